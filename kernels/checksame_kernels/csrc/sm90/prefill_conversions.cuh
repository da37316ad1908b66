// The loading warpgroup widens an fp8 cache and applies RoPE, in place, so that the consumers see plain tiles.
//
// It converts a step after it has started the next one's copies. Each tile is one group of copies, and `Later`
// counts the groups that were committed after it.
#pragma once
#include "sm90/prefill_tiles.cuh"

// Sixteen fp8 channels land in one of the two chunks that they will fill, and the thread that copied them widens
// them. Which of the two alternates with the panel, so that a row's eight threads use all banks.
DEVICE unsigned fp8_landing(unsigned piece) { return 2 * piece + piece / 4 % 2; }

template <int Dim>
DEVICE void copy_fp8_row(Panels<kKeys, Dim>& target, int row, const char* source, bool live) {
#pragma unroll
  for (int begin = 0; begin < Dim / 16; begin += 8) {
    const int piece = begin + threadIdx.x % 8;
    if (Dim % 128 == 0 || piece < Dim / 16) copy_async(target.chunk(row, fp8_landing(piece)), source + 16 * piece, live);
  }
}

template <int Dim>
DEVICE void widen_own_rows(Panels<kKeys, Dim>& stage) {
  constexpr int kBatch = 4, kStride = 16 * 64;  // in elements, from one of the thread's rows to the next
  const unsigned thread = thread_index();
#pragma unroll 1
  for (unsigned piece = thread % 8; piece < Dim / 16; piece += 8) {
    const unsigned landing = fp8_landing(piece), half = landing % 2;
    uint16_t *own = stage.chunk(thread / 8, landing), *other = stage.chunk(thread / 8, landing ^ 1);
#pragma unroll 1
    for (int row = 0; row < kKeys; row += 16 * kBatch, own += kBatch * kStride, other += kBatch * kStride) {
      uint2 bytes[kBatch][2];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const uint2* landed = reinterpret_cast<const uint2*>(own + i * kStride);
        bytes[i][0] = landed[half], bytes[i][1] = landed[1 - half];
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        *reinterpret_cast<uint4*>(own + i * kStride) = widen_e4m3(bytes[i][0]);
        *reinterpret_cast<uint4*>(other + i * kStride) = widen_e4m3(bytes[i][1]);
      }
    }
  }
}

DEVICE void hand_over(Barrier& landed) {
  fence_async_proxy();
  landed.arrive_if(true);
}

template <int Later>
DEVICE void convert_queries(const AttentionParams& p, SharedMemory& shared, const Task& task) {
  wait_copies<Later>();
  sync_named(kLoaderBarrier, kWarpgroup);
  shared.rope.rotate_queries(p, Work(task.work), shared.q);  // a copy, which stores to the tile cannot change
  hand_over(shared.q_landed);
}

template <int Later>
DEVICE void convert_keys(const AttentionParams& p, SharedMemory& shared, const Task& task, int step, int stage) {
  wait_copies<Later>();
  if constexpr (kFp8Cache) widen_own_rows(shared.k.stages[stage]);
  if constexpr (kFusedRope) {
    sync_named(kLoaderBarrier, kWarpgroup);
    shared.rope.rotate_keys<ROPE_BATCH>(p, task.work, shared.k.stages[stage], task.first_key + step * kKeys);
  }
  hand_over(shared.k_barriers.landed[stage]);
}

template <int Later>
DEVICE void convert_values(SharedMemory& shared, int stage) {
  wait_copies<Later>();
  if constexpr (kFp8Cache) widen_own_rows(shared.v.stages[stage]);
  hand_over(shared.v_barriers.landed[stage]);
}
