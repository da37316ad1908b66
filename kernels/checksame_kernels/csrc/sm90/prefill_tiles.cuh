// Prefill's shape, fixed by the build (see sm90.py), and its shared memory.
#pragma once
#include "common/fused_rope.cuh"
#include "sm90/wgmma.cuh"

constexpr int kQkDim = QK_DIM, kVDim = V_DIM, kKeys = KEYS, kStages = STAGES, kQueryStages = QUERY_STAGES;
constexpr int kConsumers = THREADS / kWarpgroup - 1, kRows = 64 * kConsumers;
constexpr bool kBulkCopies = BULK_COPIES;  // TMA; else cp.async, which serves any page size
constexpr bool kFp8Cache = FP8_CACHE, kFusedRope = FUSED_ROPE, kFp8Products = FP8_PRODUCTS;
constexpr bool kConverts = (kFp8Cache && !kFp8Products) || kFusedRope;  // in place; see prefill_conversions.cuh
static_assert(!(kConverts && (kBulkCopies || kFp8Products)));
constexpr int kConsumerWarps = 4 * kConsumers, kLoaderBarrier = 1;
constexpr int kTaskSlots = 4 * kQueryStages;  // an item is stored after the next has begun, while later ones are loaded

#if FP8_PRODUCTS
using Factor = E4M3;  // the type that the products take
#else
using Factor = Element;
#endif
constexpr int kFactorBytes = sizeof(Factor::Bits), kCacheBytes = kFp8Cache ? 1 : 2;

struct Task {
  Work work;
  int first_key, steps;  // no steps: no more work. An item without keys gets one step of zeros.
};

template <int Stages>
struct RingBarriers {
  Barrier landed[Stages], released[Stages];
};

struct SharedMemory {
  BytePanels<kRows, kQkDim * kFactorBytes> q[kQueryStages];
  BytePanels<kKeys, kQkDim * kFactorBytes> k[kStages];
  BytePanels<kKeys, kVDim * kFactorBytes> v[kStages];
#if FP8_PRODUCTS
  BytePanels<kVDim, kKeys> v_transposed[kStages];  // which is what v_barriers then guard
  Barrier v_arrived[kStages];                      // for the loader: `v` is ready to be transposed
#endif
  Task tasks[kTaskSlots];
  RingBarriers<kQueryStages> q_barriers;  // `landed` also announces the task
  RingBarriers<kStages> k_barriers, v_barriers;
  FusedRope<kQkDim, kWarpgroup> rope;
};
static_assert(sizeof(SharedMemory) <= SHARED_BYTES);

using Ring = RingPlace<kStages>;
using QueryRing = RingPlace<kQueryStages>;
