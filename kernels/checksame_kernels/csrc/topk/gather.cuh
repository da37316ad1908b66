// Gathers listed keys into a 16-bit tile in shared memory. Each warp has its own rows of the tile, so it needs no
// barrier. A key that is not listed becomes zeros and is never read.
#pragma once
#include "topk/formats.cuh"
#include "topk/lists.cuh"

// Where this warp's key number `key` lies. Call from all lanes; each may ask for another key.
struct ListedKey {
  const KeyLists& lists;
  int slot, page;

  DEVICE_MEMBER ListedKey(const TopkParams& p, const ListStep& step, int key)
      : lists(p.lists[step.list]), slot(__shfl_sync(~0u, step.slot, key)), page(quotient(max(slot, 0), lists.page_size)) {}

  DEVICE_MEMBER bool live() const { return slot >= 0; }
  DEVICE_MEMBER const char* in(const Pool& pool) const { return slot_address(pool, page, max(slot, 0) - page * lists.page_size.value, 0); }
};

// A warp's plain keys, which go straight to the tile. Eight lanes copy 64 channels of a key at a time.
template <int WarpKeys>
class PlainKeys {
  const char* sources[WarpKeys / 4];
  bool live[WarpKeys / 4];

 public:
  DEVICE_MEMBER PlainKeys(const TopkParams& p, const ListStep& step) {
#pragma unroll
    for (int i = 0; i < WarpKeys / 4; ++i) {
      const ListedKey key(p, step, 4 * i + threadIdx.x % 32 / 8);
      sources[i] = key.in(key.lists.rows) + threadIdx.x % 8 * 16, live[i] = key.live();
    }
  }

  // Starts to copy the channels from 64 * panel on, to the rows from `first_row` on.
  template <class TileType>
  DEVICE_MEMBER void copy(TileType& tile, int first_row, int panel) const {
#pragma unroll
    for (int i = 0; i < WarpKeys / 4; ++i) {
      uint16_t* first = tile.chunk(4 * i + threadIdx.x % 32 / 8, threadIdx.x % 8);
      copy_async(first + (tile.chunk(first_row, 8 * panel) - tile.chunk(0, 0)), sources[i] + 128 * panel, live[i]);
    }
  }
};

// A packed key as the cache stores it. It has an odd number of chunks, so a column of eight spans all banks.
constexpr int kRowChunks = kRowBytes / 16, kScalesChunk = kScalesApart ? kRowChunks : kCodes / 16;
using PackedRow = uint4[kRowChunks + kScalesApart];

// Eight keys of one warp, from its `first_key` on, on their way to the tile.
struct PackedKeys {
  PackedRow rows[8];

  // Eight lanes copy the part of a key that lies in one cache line.
  DEVICE_MEMBER void copy_rows(const TopkParams& p, const ListStep& step, int first_key) {
    const int lane = thread_index() % 32;
#pragma unroll
    for (int begin = 0; begin < 8; begin += 4) {
      const ListedKey key(p, step, first_key + begin + lane / 8);
      const char* source = key.in(key.lists.rows);
      const int first = lane % 8 - reinterpret_cast<int64_t>(source) / 16 % 8;
#pragma unroll
      for (int line = 0; line < (kRowChunks + 14) / 8; ++line) {
        const int chunk = first + 8 * line;
        if ((line > 0 || chunk >= 0) && (8 * line + 8 <= kRowChunks || chunk < kRowChunks)) {
          copy_exactly<16>(rows[begin + lane / 8] + chunk, source + 16 * chunk, key.live());
        }
      }
    }
  }

  DEVICE_MEMBER void copy_scales(const TopkParams& p, const ListStep& step, int first_key) {
    if constexpr (!kScalesApart) return;
    const int lane = thread_index() % 32;
    const ListedKey key(p, step, first_key + lane % 8);
    if (lane < 8) copy_exactly<8>(rows[lane] + kScalesChunk, key.in(key.lists.scales), key.live());
  }
};

DEVICE float scale_of(const uint4& scales, int panel) {
  const uint32_t words[4] = {scales.x, scales.y, scales.z, scales.w};
  if constexpr (!kScalesApart) return __uint_as_float(words[panel * 64 / kScaleChannels]);
  else return __uint_as_float(max((words[panel / 4] >> panel % 4 * 8 & 0xff) << 23, 1u << 22));  // 2^(byte - 127)
}

// Dequantises a key to a row of the tile. Four lanes, eight apart, each take 16 channels of every 64. They read so
// many panels Ahead, since the compiler cannot tell that the stores leave the key alone.
template <int Ahead, class TileType>
DEVICE void widen_key(const PackedRow& key, TileType& tile, int row) {
  constexpr int kPanels = kCodes / 64;
  const int quarter = thread_index() % 32 / 8, panel_stride = tile.chunk(0, 8) - tile.chunk(0, 0);
  uint16_t* const targets[2] = {tile.chunk(row, 2 * quarter), tile.chunk(row, 2 * quarter + 1)};
  const auto store = [&](int panel, int half, uint4 x) { *reinterpret_cast<uint4*>(targets[half] + panel * panel_stride) = x; };

  const uint4 scales = key[kScalesChunk];
  uint4 pieces[kPanels + 2];  // the codes of each panel, then two chunks of the RoPE part
#pragma unroll
  for (int i = -Ahead; i < kPanels + 2; ++i) {
    const int next = i + Ahead;
    if (next < kPanels) pieces[next] = key[4 * next + quarter];
    else if (next < kPanels + 2) pieces[next] = key[kRopeOffset / 16 + 2 * quarter + next - kPanels];
    if (i >= kPanels) {
      store(kPanels, i - kPanels, pieces[i]);
    } else if (i >= 0) {
      store(i, 0, widen_e4m3({pieces[i].x, pieces[i].y}, scale_of(scales, i)));
      store(i, 1, widen_e4m3({pieces[i].z, pieces[i].w}, scale_of(scales, i)));
    }
  }
}

// Starts to copy the channels from FirstChannel on of a tile's queries, by the first 128 threads.
template <int FirstChannel, class TileType>
DEVICE void copy_queries(const AttentionParams& p, const Work& work, TileType& q) {
  const int chunk = thread_index() % 8;
#pragma unroll 1
  for (int row = thread_index() / 8; row < TileType::kHeight; row += 16) {
    const char* source = RowPlace(p, work, min(row, work.rows - 1)).in(p.q) + 2 * FirstChannel + 16 * chunk;
#pragma unroll
    for (int panel = 0; panel < (kDim - FirstChannel) / 64; ++panel) copy_async(q.chunk(row, 8 * panel + chunk), source + 128 * panel, true);
  }
}
