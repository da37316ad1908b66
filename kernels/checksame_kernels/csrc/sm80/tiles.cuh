// The attention kernel's shape, fixed by the build (see families/sm80.py), and its shared memory.
#pragma once
#include "common/fused_rope.cuh"
#include "common/tile.cuh"

constexpr int kQkDim = QK_DIM, kVDim = V_DIM;
constexpr bool kMla = MLA, kFp8Cache = FP8_CACHE, kFp8Query = FP8_QUERY;
constexpr bool kFusedRope = FUSED_ROPE, kGeneralMasks = GENERAL_MASKS;

// Warps divide a step's work by rows, by keys and by output channels. Warps that differ only in their
// channels compute the same scores: 16 x 512 outputs would not fit one warp's registers.
constexpr int kRowWarps = ROWS / 16, kKeyWarps = KEY_WARPS, kChannelWarps = CHANNEL_WARPS;
constexpr int kWarps = kRowWarps * kKeyWarps * kChannelWarps, kThreads = 32 * kWarps;
constexpr int kRows = ROWS, kKeys = KEYS, kStages = STAGES;
constexpr int kWarpKeys = kKeys / kKeyWarps, kWarpChannels = kVDim / kChannelWarps;
static_assert(kThreads == THREADS && kWarpKeys % 16 == 0 && kStages >= 2);

// Where several warps read a key, or it must be rotated, an fp8 cache is widened once, in shared memory.
constexpr bool kWidensInRegisters = kFp8Cache && !kFusedRope && kRowWarps == 1;

struct WarpPlace {
  int row, part, key, channel;  // `part` counts the warps along the keys

  DEVICE_MEMBER WarpPlace() {
    const int warp = threadIdx.x / 32;
    row = warp % kRowWarps * 16;
    part = warp / kRowWarps % kKeyWarps;
    key = part * kWarpKeys;
    channel = warp / (kRowWarps * kKeyWarps) * kWarpChannels;
  }
};

// Swizzled like a Tile. Rows of an odd multiple of 64 bytes start in either half of the banks by turns.
template <int Height, int Width>
struct alignas(128) Fp8Tile {
  uint8_t elements[Height * Width];

  DEVICE_MEMBER uint8_t* chunk(int row, int index) {
    return elements + row * Width + (index ^ (Width % 128 ? row >> 1 & 3 : row & 7)) * 16;
  }
};

// One step's keys and values. In MLA the values are the keys' first channels.
template <template <int, int> class TileType, bool ValuesInKeys>
struct KeysAndValues {
  TileType<kKeys, kQkDim> k;
  TileType<kKeys, kVDim> v;
  DEVICE_MEMBER auto& values() { return v; }
};

template <template <int, int> class TileType>
struct KeysAndValues<TileType, true> {
  TileType<kKeys, kQkDim> k;
  DEVICE_MEMBER auto& values() { return k; }
};

using Operands = KeysAndValues<Tile, kMla>;

template <bool Fp8, bool InRegisters>
struct StageRing {
  Operands stages[kStages];
};

template <>
struct StageRing<true, true> {
  KeysAndValues<Fp8Tile, kMla> stages[kStages];
};

template <>
struct StageRing<true, false> {
  KeysAndValues<Fp8Tile, kMla> stages[kStages];
  Operands widened;
};

union SharedMemory {
  struct {
    Tile<kRows, kQkDim> q;
    StageRing<kFp8Cache, kWidensInRegisters> ring;
    FusedRope<kFusedRope ? kQkDim : 2, kThreads> rope;
  } loop;
  struct {
    float rows[kKeyWarps][kRows][kVDim + 8];  // weighted values, then the peak and the sum
    bool merges;
  } finish;
};
static_assert(sizeof(SharedMemory) <= SHARED_BYTES);
