// The loading warpgroup widens an fp8 cache and applies RoPE, in place, so that the consumers see plain tiles.
//
// It converts a step after it has started the next one's copies. Each tile is one group of copy_async calls, and
// `Later` counts the groups that were committed after it.
#pragma once
#include "sm90/prefill_tiles.cuh"

// A row of fp8 lands in the first half of its row: spread out, each 16 bytes would be a request of their own to L2.
// The eight threads that copied it read it all before they write.
template <int Dim>
DEVICE void widen_rows(Panels<kKeys, Dim>& stage) {
  constexpr int kPanels = Dim / 64, kBatch = kPanels > 2 ? 2 : 4, kStride = 16 * 64;  // elements to a thread's next row
  const unsigned thread = thread_index(), row = thread / 8, chunk = thread % 8;
  __syncwarp();
  uint16_t *narrow[kPanels], *wide[kPanels];
#pragma unroll
  for (int i = 0; i < kPanels; ++i) {
    const unsigned panel = kPanels % 2 ? i : i ^ row % 2;  // so that two rows use all banks
    narrow[i] = &stage.at(row, 32 * panel + 4 * chunk), wide[i] = stage.chunk(row, 8 * panel + chunk);
  }
#pragma unroll
  for (int first = 0; first < kKeys / 16; first += kBatch) {
    uint2 bytes[kBatch * kPanels];
#pragma unroll
    for (int i = 0; i < kBatch * kPanels; ++i) {
      bytes[i] = *reinterpret_cast<const uint2*>(narrow[i % kPanels] + (first + i / kPanels) * kStride);
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kBatch * kPanels; ++i) {
      *reinterpret_cast<uint4*>(wide[i % kPanels] + (first + i / kPanels) * kStride) = widen_e4m3(bytes[i]);
    }
  }
}

template <int Later>
DEVICE void convert_queries(const AttentionParams& p, SharedMemory& shared, const Task& task) {
  wait_copies<Later>();
  sync_named(kLoaderBarrier, kWarpgroup);
  shared.rope.rotate_queries(p, Work(task.work), shared.q);  // a copy, which stores to the tile cannot change
  shared.q_landed.arrive_if(true);
}

template <int Later>
DEVICE void convert_keys(const AttentionParams& p, SharedMemory& shared, const Task& task, int step, int stage) {
  wait_copies<Later>();
  if constexpr (kFp8Cache) widen_rows(shared.k.stages[stage]);
  if constexpr (kFusedRope) {
    sync_named(kLoaderBarrier, kWarpgroup);
    shared.rope.rotate_keys(p, shared.k.stages[stage], task.first_key + step * kKeys, task.work.key_end);
  }
  shared.k_barriers.landed[stage].arrive_if(true);
}

template <int Later>
DEVICE void convert_values(SharedMemory& shared, int stage) {
  wait_copies<Later>();
  if constexpr (kFp8Cache) widen_rows(shared.v.stages[stage]);
  shared.v_barriers.landed[stage].arrive_if(true);
}
