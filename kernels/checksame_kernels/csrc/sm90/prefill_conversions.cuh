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

#if !FP8_PRODUCTS
template <int Later>
DEVICE void convert_queries(const AttentionParams& p, SharedMemory& shared, const Task& task, int stage) {
  wait_copies<Later>();
  sync_named(kLoaderBarrier, kWarpgroup);
  shared.rope.rotate_queries(p, Work(task.work), shared.q[stage]);  // a copy, which stores to the tile cannot change
  shared.q_barriers.landed[stage].arrive_if(true);
}

template <int Later>
DEVICE void convert_keys(const AttentionParams& p, SharedMemory& shared, const Task& task, int step, int stage) {
  wait_copies<Later>();
  if constexpr (kFp8Cache) widen_rows(shared.k[stage]);
  if constexpr (kFusedRope) {
    sync_named(kLoaderBarrier, kWarpgroup);
    shared.rope.rotate_keys(p, shared.k[stage], task.first_key + step * kKeys, task.work.key_end);
  }
  shared.k_barriers.landed[stage].arrive_if(true);
}

template <int Later>
DEVICE void convert_values(SharedMemory& shared, int stage) {
  wait_copies<Later>();
  if constexpr (kFp8Cache) widen_rows(shared.v[stage]);
  shared.v_barriers.landed[stage].arrive_if(true);
}

#else
// An e4m3 wgmma sums only along contiguous bytes, so V must be transposed. Within each 16, the keys take the order
// 0 1 8 9 2 3 10 11 ..., in which the lanes hold their weights. Each warp takes 32 keys, 16 channels at a time.
DEVICE void transpose_values(SharedMemory& shared, const Ring& ring) {
  static_assert(kKeys == 128);
  constexpr int kBatch = LOADER_REGISTERS > 32 ? 4 : 2;
  const unsigned thread = thread_index(), lane = thread % 32;
  // ldmatrix gives a lane two keys by two channels. Half of the lanes store their odd channel first, to use all banks.
  const uint32_t first = lane < 16 ? 0x6420 : 0x7531, second = first ^ 0x1111;
  uint16_t* target = shared.v_transposed[ring.stage].chunk(lane % 8 * 2 + (lane / 8 ^ lane / 4) % 2, thread / 16);
  shared.v_arrived[ring.stage].wait(ring.parity);
#pragma unroll
  for (int chunk = 0; chunk < kVDim / 16; chunk += kBatch) {
    uint32_t m[kBatch][4];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) load_matrices_transposed(m[i], shared.v[ring.stage].chunk(thread, chunk + i));
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      store_matrices(target + (chunk + i) * 16 * 64, {__byte_perm(m[i][0], m[i][1], first), __byte_perm(m[i][0], m[i][1], second),
                                                      __byte_perm(m[i][2], m[i][3], first), __byte_perm(m[i][2], m[i][3], second)});
    }
  }
  fence_async_proxy();
  shared.v_barriers.landed[ring.stage].arrive_if(true);
}
#endif
