// Gathers listed keys into a 16-bit tile in shared memory. Each warp has its own rows of the tile, so it needs no
// barrier. A key that is not listed becomes zeros and is never read.
#pragma once
#include "topk/formats.cuh"
#include "topk/lists.cuh"

// A warp's plain keys, which go straight to the tile. Eight lanes copy 64 channels of a key at a time.
template <int WarpKeys>
class PlainKeys {
  const char* sources[WarpKeys / 4];
  bool live[WarpKeys / 4];

 public:
  DEVICE_MEMBER explicit PlainKeys(const ListStep& step) {
#pragma unroll
    for (int i = 0; i < WarpKeys / 4; ++i) {
      const int key = 4 * i + thread_index() % 32 / 8;
      sources[i] = step.row_of(key) + thread_index() % 8 * 16, live[i] = step.live >> key & 1;
    }
  }

  // Starts to copy Count panels of 64 channels, from the keys' panel First on, to the tile's first panels.
  // `first_row` is a multiple of 8.
  template <int First, int Count, class TileType>
  DEVICE_MEMBER void copy(TileType& tile, int first_row) const {
    const unsigned lane = thread_index() % 32;
    uint16_t* const targets[2] = {tile.chunk(first_row + lane / 8, lane % 8), tile.chunk(first_row + 4 + lane / 8, lane % 8)};
#pragma unroll
    for (int panel = 0; panel < Count; ++panel) {
#pragma unroll
      for (int i = 0; i < WarpKeys / 4; ++i) {
        copy_async(targets[i % 2] + (tile.chunk(i / 2 * 8, 8 * panel) - tile.chunk(0, 0)), sources[i] + 128 * (First + panel), live[i]);
      }
    }
  }
};

// A packed key as the cache stores it. It has an odd number of chunks, so a column of eight spans all banks.
constexpr int kRowChunks = kRowBytes / 16, kScalesChunk = kScalesApart ? kRowChunks : kCodes / 16;
using PackedRow = uint4[kRowChunks + kScalesApart];

DEVICE float scale_of(const uint4& scales, int panel) {
  const uint32_t words[4] = {scales.x, scales.y, scales.z, scales.w};
  if constexpr (!kScalesApart) return __uint_as_float(words[panel * 64 / kScaleChannels]);
  else return __uint_as_float(max((words[panel / 4] >> panel % 4 * 8 & 0xff) << 23, 1u << 22));  // 2^(byte - 127)
}

// Eight keys of one warp on their way to the tile.
struct PackedKeys {
  PackedRow rows[8];

  // Starts to copy the warp's keys from `first_key` on. Eight lanes take the part of a key in one cache line.
  DEVICE_MEMBER void copy(const ListStep& step, int first_key) {
    const unsigned lane = thread_index() % 32;
#pragma unroll
    for (int begin = 0; begin < 8; begin += 4) {
      const int row = begin + lane / 8;
      const char* source = step.row_of(first_key + row);
      const bool live = step.live >> (first_key + row) & 1;
      const int first = lane % 8 - static_cast<uint32_t>(reinterpret_cast<int64_t>(source)) / 16 % 8;
      uint4* target = rows[row] + first;
      source += 16 * first;
      constexpr int kWhole = kRowChunks / 8, kLines = (kRowChunks + 14) / 8;
      copy_exactly<16>(target, source, live, first >= 0);
#pragma unroll
      for (int line = 1; line < kWhole; ++line) copy_exactly<16>(target + 8 * line, source + 128 * line, live);
#pragma unroll
      for (int line = kWhole; line < kLines; ++line) copy_exactly<16>(target + 8 * line, source + 128 * line, live, first < kRowChunks - 8 * line);
    }
    if constexpr (kScalesApart) copy_exactly<8>(rows[lane % 8] + kScalesChunk, step.scales, step.live >> lane & 1, lane - first_key < 8);
  }

  // Dequantises the keys to the rows from `first_row` on; the RoPE part goes to `tail`, which is laid out as the tile
  // is. Four lanes, eight apart, each take 16 channels of every 64 of a key. They read so many panels Ahead, since
  // the compiler cannot tell that the stores leave the keys alone.
  template <int Ahead, class TileType>
  DEVICE_MEMBER void widen(TileType& tile, uint16_t* tail, int first_row) const {
    constexpr int kPanels = kCodes / 64;
    const unsigned lane = thread_index() % 32, row = first_row + lane % 8, quarter = lane / 8;
    const PackedRow& key = rows[lane % 8];
    const int64_t places[2] = {tile.chunk(row, 2 * quarter) - tile.chunk(0, 0), tile.chunk(row, 2 * quarter + 1) - tile.chunk(0, 0)};
    const auto store = [&](uint16_t* panel, int half, uint4 x) { *reinterpret_cast<uint4*>(panel + places[half]) = x; };

    const uint4 scales = key[kScalesChunk];
    uint4 pieces[kPanels + 2];  // the codes of each panel, then two chunks of the RoPE part
#pragma unroll
    for (int i = -Ahead; i < kPanels + 2; ++i) {
      const int next = i + Ahead;
      if (next < kPanels) pieces[next] = key[4 * next + quarter];
      else if (next < kPanels + 2) pieces[next] = key[kRopeOffset / 16 + 2 * quarter + next - kPanels];
      if (i >= kPanels) {
        store(tail, i - kPanels, pieces[i]);
      } else if (i >= 0) {
        store(tile.chunk(0, 8 * i), 0, widen_e4m3({pieces[i].x, pieces[i].y}, scale_of(scales, i)));
        store(tile.chunk(0, 8 * i), 1, widen_e4m3({pieces[i].z, pieces[i].w}, scale_of(scales, i)));
      }
    }
  }
};

// Starts to copy a tile's queries, by the first 128 threads.
template <class TileType>
DEVICE void copy_queries(const AttentionParams& p, const Work& work, TileType& q) {
  const int chunk = thread_index() % 8;
#pragma unroll 1
  for (int row = thread_index() / 8; row < TileType::kHeight; row += 16) {
    const char* source = RowPlace(p, work, min(row, work.rows - 1)).in(p.q) + 16 * chunk;
#pragma unroll
    for (int panel = 0; panel < kDim / 64; ++panel) copy_async(q.chunk(row, 8 * panel + chunk), source + 128 * panel, true);
  }
}
