// Brings queries, keys and values into shared memory, and readies them for the tensor cores.
#pragma once
#include "sm80/steps.cuh"

// Eight neighbouring threads copy 128 bytes of a row at a time.
constexpr int kRowsAtOnce = kThreads / 8;
constexpr int kCacheBytes = kFp8Cache ? 1 : 2;

template <int Bytes, class TileType>
DEVICE void copy_row(TileType& tile, int row, int first_chunk, const char* source, bool live) {
#pragma unroll
  for (int begin = 0; begin < Bytes / 16; begin += 8) {
    const int chunk = begin + threadIdx.x % 8;
    if (Bytes % 128 != 0 && chunk >= Bytes / 16) continue;
    copy_async(tile.chunk(row, first_chunk + chunk), source + 16 * chunk, live);
  }
}

// Each 8 bytes of fp8 land at the start of the 16 that they will widen to.
template <int Channels>
DEVICE void load_query_row(Tile<kRows, kQkDim>& q, int row, int first_chunk, const char* source, bool live) {
  if constexpr (!kFp8Query) return copy_row<2 * Channels>(q, row, first_chunk, source, live);
#pragma unroll
  for (int begin = 0; begin < Channels / 8; begin += 8) {
    const int chunk = begin + threadIdx.x % 8;
    copy_exactly<8>(q.chunk(row, first_chunk + chunk), source + 8 * chunk, live);
  }
}

DEVICE void load_queries(const AttentionParams& p, const Work& work, Tile<kRows, kQkDim>& q) {
  for (int row = threadIdx.x / 8; row < kRows; row += kRowsAtOnce) {
    const bool live = row < work.rows;
    const RowPlace place(p, work, live ? row : 0);
    load_query_row<kMla ? kVDim : kQkDim>(q, row, 0, place.in(p.q), live);
    if constexpr (kMla) load_query_row<kQkDim - kVDim>(q, row, kVDim / 8, place.in(p.q_pe), live);
  }
}

// Widens the fp8 queries that this thread copied, once they have landed. Their scale applies to the scores.
DEVICE void widen_queries(Tile<kRows, kQkDim>& q) {
  for (int row = threadIdx.x / 8; row < kRows; row += kRowsAtOnce) {
#pragma unroll
    for (int begin = 0; begin < kQkDim / 8; begin += 8) {
      void* chunk = q.chunk(row, begin + threadIdx.x % 8);
      *static_cast<uint4*>(chunk) = widen_e4m3(*static_cast<const uint2*>(chunk));
    }
  }
}

// Loads a work item's K and V with cp.async, one key tile at a time. A key that none of its rows sees becomes zeros
// and is never read, so NaN in an unused slot cannot reach an mma. The eight threads that share rows look up one key
// each, a step ahead of its use, and pass its addresses round.
class KeyLoader {
  static constexpr int kTurns = kKeys / kRowsAtOnce;  // keys that a thread helps to copy in each step
  static_assert(kKeys % kRowsAtOnce == 0 && kTurns <= 8);
  const AttentionParams& p;
  const Work& work;
  const KeySteps& steps;
  int next_step = 0, slot;
  int64_t page;
  bool live;

  DEVICE_MEMBER void look_up_page() {
    const KeyStep step = steps[next_step++];
    const int offset = threadIdx.x / 8 + threadIdx.x % 8 % kTurns * kRowsAtOnce, key = step.first_key + offset;
    const int nth = quotient(key, p.paging.page_size);
    live = kGeneralMasks ? step.loads(offset) : key < work.key_end;
    page = page_entry(p, work, nth, live), slot = key - nth * p.paging.page_size.value;
  }

 public:
  DEVICE_MEMBER KeyLoader(const AttentionParams& p, const Work& work, const KeySteps& steps) : p(p), work(work), steps(steps) {
    look_up_page();
  }

  template <class Stage>
  DEVICE_MEMBER void load_next(Stage& stage) {
    const int64_t own_k = live ? reinterpret_cast<int64_t>(slot_address(p.k, page, slot, work.kv_head)) : 0;
    const int64_t own_v = reinterpret_cast<int64_t>(slot_address(p.v, page, slot, work.kv_head));
    look_up_page();
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const char* k = reinterpret_cast<const char*>(__shfl_sync(~0u, own_k, turn, 8));
      const char* v = reinterpret_cast<const char*>(__shfl_sync(~0u, own_v, turn, 8));
      const int row = threadIdx.x / 8 + turn * kRowsAtOnce;
      if constexpr (kMla) {
        copy_row<kCacheBytes * kVDim>(stage.k, row, 0, k, k);
        copy_row<kCacheBytes * (kQkDim - kVDim)>(stage.k, row, kCacheBytes * kVDim / 16, v, k);
      } else {
        copy_row<kCacheBytes * kQkDim>(stage.k, row, 0, k, k);
        copy_row<kCacheBytes * kVDim>(stage.v, row, 0, v, k);
      }
    }
  }
};

// The cache's scales apply to scores and outputs.
template <int Width>
DEVICE void widen(Fp8Tile<kKeys, Width>& narrow, Tile<kKeys, Width>& wide) {
  constexpr int kChunks = kKeys * Width / 8 / kThreads;
  static_assert(kKeys * Width / 8 % kThreads == 0);
  uint2 bytes[kChunks];  // all read first, since the compiler cannot tell that the stores leave them alone
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    const int row = (threadIdx.x + i * kThreads) / (Width / 8), chunk = (threadIdx.x + i * kThreads) % (Width / 8);
    bytes[i] = reinterpret_cast<const uint2*>(narrow.chunk(row, chunk / 2))[chunk % 2];
  }
#pragma unroll
  for (int i = 0; i < kChunks; ++i) {
    const int row = (threadIdx.x + i * kThreads) / (Width / 8), chunk = (threadIdx.x + i * kThreads) % (Width / 8);
    *reinterpret_cast<uint4*>(wide.chunk(row, chunk)) = widen_e4m3(bytes[i]);
  }
}

template <bool Fp8, bool InRegisters>
DEVICE auto& widened(StageRing<Fp8, InRegisters>& ring, int stage) {
  if constexpr (Fp8 && !InRegisters) {
    widen(ring.stages[stage].k, ring.widened.k);
    if constexpr (!kMla) widen(ring.stages[stage].v, ring.widened.values());
    __syncthreads();
    return ring.widened;
  } else {
    return ring.stages[stage];
  }
}

// Call from all threads, once the step's copies have landed.
template <class Loop>
DEVICE auto& ready_operands(const AttentionParams& p, const Work& work, Loop& loop, int step, const KeyStep& keys) {
  auto& operands = widened(loop.ring, step % kStages);
  if constexpr (kFusedRope) {
    if (step == 0) loop.rope.rotate_queries(p, work, loop.q);
    loop.rope.rotate_keys(p, operands.k, keys.first_key, keys.end_key);
    __syncthreads();
  }
  return operands;
}
