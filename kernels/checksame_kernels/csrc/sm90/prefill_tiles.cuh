// Prefill's shape, fixed by the build (see sm90.py), and its shared memory.
#pragma once
#include "common/fused_rope.cuh"
#include "sm90/wgmma.cuh"

constexpr int kQkDim = QK_DIM, kVDim = V_DIM, kRows = 128, kKeys = KEYS, kStages = STAGES;
constexpr bool kBulkCopies = BULK_COPIES;  // else a copy_async for each chunk, which serves any page size
constexpr bool kFp8Cache = FP8_CACHE, kFusedRope = FUSED_ROPE, kConverts = kFp8Cache || kFusedRope;
static_assert(!(kConverts && kBulkCopies));
constexpr int kConsumerWarps = 8, kLoaderBarrier = 1;
constexpr int kTaskSlots = 4;  // an item is stored only after the next has begun, while a third is being loaded

struct Task {
  Work work;
  int first_key, steps;  // no steps: no more work. An item without keys gets one step of zeros.
};

template <int Dim>
struct KeyRing {
  Panels<kKeys, Dim> stages[kStages];
};

struct RingBarriers {
  Barrier landed[kStages], released[kStages];
};

struct SharedMemory {
  Panels<kRows, kQkDim> q;
  KeyRing<kQkDim> k;
  KeyRing<kVDim> v;
  Task tasks[kTaskSlots];
  Barrier q_landed, q_released;  // q_landed also announces the task
  RingBarriers k_barriers, v_barriers;
  FusedRope<kQkDim, kWarpgroup> rope;
};
static_assert(sizeof(SharedMemory) <= SHARED_BYTES);

using Ring = RingPlace<kStages>;
