// A matrix in shared memory.
#pragma once
#include "common/numeric.cuh"

// 16-bit elements in chunks of 16 bytes. Chunks are swizzled by row, so a column of 8 spans all banks.
template <int Height, int Width>
struct alignas(128) Tile {
  static_assert(Width % 64 == 0);
  static constexpr int kHeight = Height;
  uint16_t elements[Height * Width];

  DEVICE_MEMBER uint16_t* chunk(int row, int index) { return elements + row * Width + (index ^ (row & 7)) * 8; }
  DEVICE_MEMBER uint16_t& at(int row, unsigned channel) { return chunk(row, channel / 8)[channel % 8]; }
};
