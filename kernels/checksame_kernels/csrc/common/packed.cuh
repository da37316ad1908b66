// Neighbouring elements that move in one access.
#pragma once
#include "common/numeric.cuh"

template <int Count, bool Paired = Count % 2 == 0 && sizeof(Element::Bits) == 2>
struct alignas(Count * sizeof(Element::Bits)) Packed {
  Element::Bits bits[Count];

  DEVICE_MEMBER float operator[](int i) const { return to_float<Element>(bits[i]); }

  DEVICE_MEMBER void round_from(const float* values) {
#pragma unroll
    for (int i = 0; i < Count; ++i) bits[i] = from_float<Element>(values[i]);
  }
};

template <int Count>
struct alignas(2 * Count) Packed<Count, true> {
  uint32_t pairs[Count / 2];

  DEVICE_MEMBER float operator[](int i) const {
    return to_float<Element>(i % 2 ? pairs[i / 2] >> 16 : pairs[i / 2] & 0xffff);
  }

  DEVICE_MEMBER void round_from(const float* values) {
#pragma unroll
    for (int i = 0; i < Count / 2; ++i) pairs[i] = pack<Element>(values[2 * i], values[2 * i + 1]);
  }
};
