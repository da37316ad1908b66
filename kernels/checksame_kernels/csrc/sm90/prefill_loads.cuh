// The warpgroup that draws prefill's work and loads it.
#pragma once
#include "sm90/boxes.cuh"
#include "sm90/prefill_conversions.cuh"

// Eight neighbouring threads copy one panel's row at a time.
template <int Bytes, class Stage>
DEVICE void copy_row(Stage& target, int row, const char* source, bool live) {
  const int chunk = threadIdx.x % 8;
#pragma unroll
  for (int panel = 0; 128 * panel < Bytes; ++panel) {
    if (Bytes % 128 != 0 && 128 * panel + 16 * chunk >= Bytes) continue;
    copy_async(target.panels[panel].chunk(row, chunk), source + 128 * panel + 16 * chunk, live);
  }
}

// A step's keys by bulk copies. Each thread takes at most one box of one panel.
class BoxCopier {
  int panel, row;
  Box box;

 public:
  static constexpr int kArrivals = kWarpgroup / 32;

  // Neighbouring copies go to different warps, since a warp issues its lanes' copies one by one.
  DEVICE_MEMBER BoxCopier(const HopperParams& h, const Work& work, int first_key) {
    const int offset = (threadIdx.x % 32 * 4 + threadIdx.x / 32) << h.log2_box_keys;
    panel = offset / kKeys, row = offset % kKeys;
    box = key_box(h, work, first_key + row);
  }

  template <int Dim, class Stage>
  DEVICE_MEMBER void copy(const HopperParams& h, const TensorMap& map, const MapUnits& units, const Pool&,
                          Stage& stage, Barrier& landed) const {
    const bool has_box = panel < Stage::kCount;
    const int boxes = __popc(__ballot_sync(~0u, has_box));
    if (threadIdx.x % 32 == 0) landed.arrive_expecting(boxes * 128 << h.log2_box_keys);
    const int channel = box.head * units.head_channels + 64 * panel;
    const Box placed = {box.row, box.shift, box.head, box.page * units.page_units + box.head * units.head_units};
    if (has_box) copy_box(stage.panels[panel].elements + 64 * row, map, channel, placed, landed);
    __syncwarp();
  }
};

// A step's keys chunk by chunk. The eight threads that share rows look up one each, and pass its address round.
class ChunkCopier {
  static constexpr int kTurns = kKeys / 16;
  int64_t page;
  int slot, head;
  bool live;

 public:
  static constexpr int kArrivals = kWarpgroup;

  DEVICE_MEMBER ChunkCopier(const HopperParams& h, const Work& work, int first_key) : head(work.kv_head) {
    const int key = first_key + threadIdx.x / 8 + threadIdx.x % 8 % kTurns * 16;
    const Divisor& page_size = h.attention.paging.page_size;
    live = key < work.key_end;
    const int nth = quotient(key, page_size);
    page = page_entry(h.attention, work, nth, live), slot = key - nth * page_size.value;
  }

  template <int Dim, class Stage>
  DEVICE_MEMBER void copy(const HopperParams&, const TensorMap&, const MapUnits&, const Pool& pool,
                          Stage& stage, Barrier& landed) const {
    const int64_t own = live ? reinterpret_cast<int64_t>(slot_address(pool, page, slot, head)) : 0;
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int64_t address = __shfl_sync(~0u, own, turn, 8);
      copy_row<kCacheBytes * Dim>(stage, threadIdx.x / 8 + 16 * turn, reinterpret_cast<const char*>(address), address != 0);
    }
    kConverts ? commit_copies() : landed.arrive_after_copies();
  }
};

#if BULK_COPIES
using KeyCopier = BoxCopier;
#else
using KeyCopier = ChunkCopier;
#endif

DEVICE Task task_for(const HopperParams& h, int ticket, int tickets) {
  if (ticket >= tickets) return {};
  Task task = {work_for(h.attention, ticket)};
  task.first_key = kBulkCopies ? first_column_key(task.work, h.log2_box_keys) : task.work.key_begin;
  task.steps = max(ceil_div(task.work.key_end - task.first_key, kKeys), 1);
  return task;
}

DEVICE void load_queries(const AttentionParams& p, SharedMemory& shared, const Task& task, const QueryRing& ring) {
  Barrier& landed = shared.q_barriers.landed[ring.stage];
  shared.q_barriers.released[ring.stage].wait(ring.parity ^ 1);
  if (task.steps) {
#pragma unroll 2
    for (int row = threadIdx.x / 8; row < kRows; row += kWarpgroup / 8) {
      const bool live = row < task.work.rows;
      copy_row<kFactorBytes * kQkDim>(shared.q[ring.stage], row, RowPlace(p, task.work, live ? row : 0).in(p.q), live);
    }
  }
  kFusedRope && task.steps ? commit_copies() : landed.arrive_after_copies();
  landed.arrive_if(threadIdx.x == 0);  // releases the task, which this thread wrote
}

// A block's first ticket is its index. Each item then draws one more, so the counter ends where it wraps to zero.
DEVICE void run_loader(const HopperParams& h, SharedMemory& shared) {
  const AttentionParams& p = h.attention;
  const int tickets = ticket_count(p);
  int ticket = blockIdx.x;
  Ring ring;
  if constexpr (kFusedRope) shared.rope.prepare(p.rotation);
  for (unsigned turn = 0;; ++turn) {
    Task& task = shared.tasks[turn % kTaskSlots];
    if (threadIdx.x == 0) task = task_for(h, ticket, tickets);
    sync_named(kLoaderBarrier, kWarpgroup);
    KeyCopier copier(h, task.work, task.first_key);
#if FP8_PRODUCTS
    if (turn > 0) transpose_values(shared, ring.back());
#endif
    load_queries(p, shared, task, QueryRing::at(turn));
    if (!task.steps) break;

    for (int step = 0; step < task.steps; ++step, ring.advance()) {
      // Drawn late, for balance, but before it is needed.
      if (threadIdx.x == 0 && step == max(task.steps - 2, 0)) {
        ticket = gridDim.x + atomicInc(&plan_header(p).ticket, tickets - 1);
      }
      shared.k_barriers.released[ring.stage].wait(ring.parity ^ 1);
      copier.copy<kQkDim>(h, h.k, h.k_units, p.k, shared.k[ring.stage], shared.k_barriers.landed[ring.stage]);
      const KeyCopier next(h, task.work, task.first_key + (step + 1) * kKeys);
#if FP8_PRODUCTS
      if (kStages == 2 && step > 0) transpose_values(shared, ring.back());
      shared.v_barriers.released[ring.stage].wait(ring.parity ^ 1);
      copier.copy<kVDim>(h, h.v, h.v_units, p.v, shared.v[ring.stage], shared.v_arrived[ring.stage]);
      if (kStages > 2 && step > 0) transpose_values(shared, ring.back());
#else
      if (kFusedRope && step == 0) convert_queries<1>(p, shared, task, QueryRing::at(turn).stage);
      if (kConverts && step > 0) convert_keys<2>(p, shared, task, step - 1, ring.previous());
      shared.v_barriers.released[ring.stage].wait(ring.parity ^ 1);
      copier.copy<kVDim>(h, h.v, h.v_units, p.v, shared.v[ring.stage], shared.v_barriers.landed[ring.stage]);
      if (kConverts && step > 0) convert_values<2>(shared, ring.previous());
#endif
      copier = next;
    }
#if !FP8_PRODUCTS
    if constexpr (kConverts) {
      convert_keys<1>(p, shared, task, task.steps - 1, ring.previous());
      convert_values<0>(shared, ring.previous());
    }
#endif
  }
  commit_copies();
  wait_copies<0>();
}
