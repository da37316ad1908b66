// Paged prefill on wgmma; docs/kernel-design.md has the reasons. One warpgroup loads, and two take 64 rows each.
//
// A consumer starts one step's scores together with the values of the step before, and does its softmax while
// those and the other consumer's products run. The steps of successive work items form one such stream.
#include "sm90/prefill_loads.cuh"
#include "sm90/results.cuh"

constexpr bool kSoftCap = SOFT_CAP, kFp8Out = FP8_OUT;
constexpr bool kQueriesInRegisters = QUERIES_IN_REGISTERS;  // which frees their buffer for the next item's at once
constexpr int kTurnBarrier = 2;                             // and the next: one for each consumer

class Consumer {
  const AttentionParams& p;
  SharedMemory& shared;
  const int side;  // 0 or 1
  int turn = -1, first_key, steps_left;
  Ring k_ring, v_ring;
  KeyRange ranges[2];
  OnlineSoftmax softmax;
  float decay[2];
  uint32_t queries[kQueriesInRegisters ? kQkDim / 16 : 1][4], weights[kKeys / 16][4];
  Accumulator<kKeys> scores;
  Accumulator<kVDim> output;

  DEVICE_MEMBER int first_row() const { return 64 * side + warp_row(); }

  // The consumers take turns to start products, so that their softmax phases do not coincide.
  DEVICE_MEMBER void await_turn() const { sync_named(kTurnBarrier + side, 2 * kWarpgroup); }
  DEVICE_MEMBER void pass_turn() const { arrive_named(kTurnBarrier + 1 - side, 2 * kWarpgroup); }

  // False when the work has run out.
  DEVICE_MEMBER bool begin_item() {
    shared.q_landed.wait(++turn % 2);
    const Task& task = shared.tasks[turn % kTaskSlots];
    first_key = task.first_key, steps_left = uniform(task.steps);
    if (!steps_left) return false;
    for (int half = 0; half < 2; ++half) ranges[half] = visible_keys(p, task.work, first_row() + lane_row(half));
    softmax = {};
    if constexpr (kQueriesInRegisters) {
      const int lane = threadIdx.x % 32;
#pragma unroll
      for (int step = 0; step < kQkDim / 16; ++step) {
        load_matrices(queries[step], shared.q.panels[step / 4].chunk(first_row() + lane % 16, step % 4 * 2 + lane / 16));
      }
      shared.q_released.arrive_warp();
    } else {
      fence_async_proxy();
    }
    return true;
  }

  DEVICE_MEMBER void await(const RingBarriers& barriers, const Ring& ring) const {
    barriers.landed[ring.stage].wait(ring.parity);
    if constexpr (!kBulkCopies) fence_async_proxy();
  }

  template <bool Add>
  DEVICE_MEMBER void multiply_keys(int step) {
    const uint64_t keys = Operand<kKeys>(&shared.k.stages[k_ring.stage]).channels(step);
    if constexpr (kQueriesInRegisters) multiply<Add, false>(scores, queries[step], keys);
    else multiply<Add, false>(scores, Operand<kRows>(shared.q.chunk(64 * side, 0)).channels(step), keys);
  }

  DEVICE_MEMBER void start_scores() {
    begin_products();
    multiply_keys<false>(0);
#pragma unroll
    for (int step = 1; step < kQkDim / 16; ++step) multiply_keys<true>(step);
    commit_products();
  }

  DEVICE_MEMBER void start_values() {
    const Operand<kKeys> values(&shared.v.stages[v_ring.stage]);
    await(shared.v_barriers, v_ring);
    pin(output);
    begin_products();
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) multiply<true, true>(output, weights[step], values.rows(step));
    commit_products();
  }

  // Call once the scores are done.
  DEVICE_MEMBER void apply_softmax() {
    pin(scores);
    shared.k_barriers.released[k_ring.stage].arrive_warp();
    k_ring.advance();
    --steps_left;
    if constexpr (!kQueriesInRegisters) shared.q_released.arrive_warp(steps_left == 0);

    if constexpr (kSoftCap) scores.each([&](float& x, int, int) { x = fast_tanh(x * p.score_scale); });
    if (first_key < ranges[1].first || first_key + kKeys - 1 > ranges[0].last) mask_scores(scores, first_key, ranges);
    softmax.absorb(scores, kSoftCap ? p.cap : p.score_scale, decay);
    first_key += kKeys;
    pin(scores);
  }

  DEVICE_MEMBER void finish_values() {
    wait_products<0>();
    pin(output);
    shared.v_barriers.released[v_ring.stage].arrive_warp();
    v_ring.advance();
  }

  DEVICE_MEMBER void round_weights() {
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) scores.to_operand(step, weights[step]);
  }

  DEVICE_MEMBER void store_previous_item(const OnlineSoftmax& ended) const {
    const Work work = shared.tasks[(turn - 1) % kTaskSlots].work;
    float factors[2];
    store_totals<kVDim>(p, work, ended, first_row(), work.rows, factors);
    store_values<kVDim, kFp8Out>(p, work, output, factors, first_row(), work.rows, 0);
  }

  // Leaves this step's softmax in `scores`, and all earlier steps in `output`.
  DEVICE_MEMBER void overlapped_step() {
    await(shared.k_barriers, k_ring);
    await_turn();
    start_scores();
    start_values();
    pass_turn();
    wait_products<1>();
    apply_softmax();
    finish_values();
  }

 public:
  DEVICE_MEMBER Consumer(const AttentionParams& p, SharedMemory& shared, int side) : p(p), shared(shared), side(side) {}

  DEVICE_MEMBER void run() {
    if (!begin_item()) return;
    if (side == 1) pass_turn();
    await(shared.k_barriers, k_ring);
    start_scores();
    wait_products<0>();
    apply_softmax();

    for (;;) {
      round_weights();
      output.clear();
      while (steps_left) {
        overlapped_step();
        round_weights();
        output.scale_rows(decay);
      }
      const OnlineSoftmax ended = softmax;
      if (begin_item()) {
        overlapped_step();
        store_previous_item(ended);
      } else {
        if (side == 0) await_turn();  // takes up the other's last pass
        start_values();
        finish_values();
        store_previous_item(ended);
        return;
      }
    }
  }
};

DEVICE void prepare_block(const HopperParams& h, SharedMemory& shared) {
  if (threadIdx.x < 2 * kStages) {
    RingBarriers& barriers = threadIdx.x % 2 ? shared.v_barriers : shared.k_barriers;
    barriers.landed[threadIdx.x / 2].init(KeyCopier::kArrivals);
    barriers.released[threadIdx.x / 2].init(kConsumerWarps);
    if (threadIdx.x == 0) shared.q_landed.init(kWarpgroup + 1), shared.q_released.init(kConsumerWarps);
    publish_barriers();
  }
  if (kBulkCopies && threadIdx.x == 32) prefetch_map(h.k), prefetch_map(h.v);
  if (threadIdx.x == 64) prefetch_line(plan_items(h.attention) + quotient(blockIdx.x, h.attention.kv_heads));
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) prefill(const __grid_constant__ HopperParams h) {
  SharedMemory& shared = dynamic_shared<SharedMemory>();
  const int warpgroup = warp_index() / 4;
  prepare_block(h, shared);
  admit_next_kernel();
  if (warpgroup == 0) {
    lower_registers<LOADER_REGISTERS>();
    run_loader(h, shared);
  } else {
    raise_registers<(504 - LOADER_REGISTERS) / 2>();
    Consumer(h.attention, shared, warpgroup - 1).run();
  }
}
