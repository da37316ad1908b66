// MLA on wgmma. A persistent block runs 64 rows of each of its work items; docs/kernel-design.md has the reasons.
//
// The scoring warpgroup keeps the queries in registers, which leaves shared memory for three stages of keys. Two
// summing warpgroups each own half of the output's channels. They also issue the loads.
#include "sm90/mla_loads.cuh"
#include "sm90/results.cuh"

constexpr int kScoringBarrier = 1;
constexpr int kThirdSteps = 4 * kPanels / kThirds;  // products, 16 channels deep

using Ring = RingPlace<kStages>;
using Scores = Accumulator<kKeys>;
using LatentQueries = uint32_t[kLatentDim / 16 - 1][4];

DEVICE void take_queries(SharedMemory& shared, const Ring& ring, LatentQueries& queries) {
  Stage& stage = shared.stages[ring.stage];
  const int lane = thread_index() % 32;
  for (const Barrier& third : shared.landed[ring.stage]) third.wait(ring.parity);
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int chunk = thread_index() + i * kWarpgroup;
    reinterpret_cast<uint4*>(&shared.q_pe)[chunk] = reinterpret_cast<const uint4*>(&stage)[chunk];
  }
  const int row = thread_index() % kRows, chunk = thread_index() / kRows;
  shared.q_first.chunks[chunk][row] = *reinterpret_cast<const uint4*>(stage.panels[1].chunk(row, chunk));
#pragma unroll
  for (int step = 1; step < kLatentDim / 16; ++step) {
    load_matrices(queries[step - 1], stage.panels[1 + step / 4].chunk(warp_row() + lane % 16, step % 4 * 2 + lane / 16));
  }
  fence_async_proxy();
  sync_named(kScoringBarrier, kWarpgroup);
  shared.scored[ring.stage].arrive_if(true);
}

// Starts the products as three groups, one for each third of the stage.
DEVICE void start_scores(SharedMemory& shared, const Ring& ring, const LatentQueries& queries, Scores& scores) {
  const Operand<kRows> q_pe(&shared.q_pe);
  const Operand<kKeys> keys(&shared.stages[ring.stage]);
#pragma unroll
  for (int third = 0; third < kThirds; ++third) {
    shared.landed[ring.stage][third].wait(ring.parity);
    if constexpr (!kBulkCopies) fence_async_proxy();
    begin_products();
#pragma unroll
    for (int step = third * kThirdSteps; step < (third + 1) * kThirdSteps; ++step) {
      if (step == 0) multiply<false, false>(scores, q_pe.channels(step), keys.channels(step));
      else if (step < 4) multiply<true, false>(scores, q_pe.channels(step), keys.channels(step));
      else if (step == 4) multiply<true, false>(scores, shared.q_first.operand(), keys.channels(step));
      else multiply<true, false>(scores, queries[step - 5], keys.channels(step));
    }
    commit_products();
  }
}

DEVICE void share_factors(SharedMemory& shared, int stage, const float (&factors)[2]) {
  float* row = shared.factors[stage] + warp_row() + lane_row(0);
  if (lane_column() == 0) row[0] = factors[0], row[8] = factors[1];
}

DEVICE void take_factors(const SharedMemory& shared, int stage, float (&factors)[2]) {
  const float* row = shared.factors[stage] + warp_row() + lane_row(0);
  factors[0] = row[0], factors[1] = row[8];
}

DEVICE void share_weights(SharedMemory& shared, int stage, const Scores& weights, const float (&decay)[2]) {
  const int lane = thread_index() % 32;
  sync_named(kScoringBarrier, kWarpgroup);  // every warp has done with the panel that the weights replace
#pragma unroll
  for (int step = 0; step < kKeys / 16; ++step) {
    uint32_t rounded[4];
    weights.to_operand(step, rounded);
    store_matrices(shared.stages[stage].panels[0].chunk(warp_row() + lane % 16, 2 * step + lane / 16), rounded);
  }
  share_factors(shared, stage, decay);
  fence_async_proxy();
}

DEVICE void score_item(const HopperParams& h, SharedMemory& shared, const WorkItem& item, Ring& ring) {
  const AttentionParams& p = h.attention;
  int last_key[2];  // of each row, counted from this lane's first column in the step
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    last_key[half] = visible_keys(p, {item, 0}, warp_row() + lane_row(half)).last - item.key_begin - lane_column();
  }
  int keys_left = uniform(item.key_end - item.key_begin);
  LatentQueries queries;
  take_queries(shared, ring, queries);

  OnlineSoftmax softmax;
  bool owed = false;  // the summing warps have yet to hear of the last step's weights
  do {
    Barrier& last_scored = shared.scored[ring.stage];
    ring.advance();
    // They hear when these scores are nearly done, so that their products fill the time of this step's softmax;
    // but at once if the keys are late, to free the stage sooner.
    const bool late = !shared.landed[ring.stage][0].has_passed(ring.parity);
    last_scored.arrive_if(owed && late);
    Scores scores;
    start_scores(shared, ring, queries, scores);
    wait_products<1>();
    last_scored.arrive_if(owed && !late);
    wait_products<0>();
    pin(scores);

    if (last_key[0] < kKeys - 7) {
      scores.each([&](float& x, int half, int column) { x = column > last_key[half] ? minus_infinity() : x; });
    }
    float decay[2];
    softmax.absorb(scores, p.score_scale, decay);
    share_weights(shared, ring.stage, scores, decay);
    owed = true;
    last_key[0] -= kKeys, last_key[1] -= kKeys, keys_left -= kKeys;
  } while (keys_left > 0);

  float factors[2];
  store_totals<kLatentDim>(p, {item, 0}, softmax, warp_row(), item.rows, factors);
  Barrier& last_scored = shared.scored[ring.stage];
  ring.advance();
  shared.released[ring.stage].wait(ring.parity ^ 1);  // its factors of the last lap have been read
  share_factors(shared, ring.stage, factors);
  last_scored.arrive_if(true);
}

// A summing warp's way round the ring. A stage is refilled when these warps have left it.
class Summer {
  const HopperParams& h;
  SharedMemory& shared;
  const int warp;
  Loader loader;
  Ring ring;

  DEVICE_MEMBER int loading_warp() const { return warp % kSummingWarps; }
  DEVICE_MEMBER bool loads() const { return KeyCopier::has_share(h, loading_warp()); }

  DEVICE_MEMBER void enter_stage() {
    if (loads()) loader.prepare(h, loading_warp());
    shared.scored[ring.stage].wait(ring.parity);
  }

  DEVICE_MEMBER void leave_stage() {
    Barrier& released = shared.released[ring.stage];
    released.arrive_if(true);  // by every lane, or racecheck cannot see that all have read their factors
    if (loads() && loader.has_load()) {
      released.wait(ring.parity);
      loader.load(h, shared, ring.stage, loading_warp());
    }
    ring.advance();
  }

  DEVICE_MEMBER int first_channel() const { return (warp / 4 - 1) * (kLatentDim / 2); }

  DEVICE_MEMBER void add_values(Accumulator<kLatentDim / 2>& output) {
    float decay[2];
    take_factors(shared, ring.stage, decay);
    if (__any_sync(~0u, decay[0] != 1.f || decay[1] != 1.f)) output.scale_rows(decay);

    const auto* panels = shared.stages[ring.stage].panels;
    const Operand<kKeys> weights(panels), values(panels + 1 + first_channel() / 64);
    pin(output);
    begin_products();
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) multiply<true, true>(output, weights.channels(step), values.rows(step));
    commit_products();
    wait_products<0>();
    pin(output);
  }

 public:
  DEVICE_MEMBER Summer(const HopperParams& h, SharedMemory& shared, int warp, int first_item)
      : h(h), shared(shared), warp(warp), loader(first_item) {
    if (!loads()) return;
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) {
      loader.prepare(h, loading_warp());
      if (loader.has_load()) loader.load(h, shared, stage, loading_warp());
    }
  }

  DEVICE_MEMBER void sum_item(const WorkItem& item) {
    int keys_left = uniform(item.key_end - item.key_begin);
    enter_stage();  // that of the queries
    leave_stage();

    Accumulator<kLatentDim / 2> output;
    output.clear();
    do {
      enter_stage();
      add_values(output);
      leave_stage();
    } while ((keys_left -= kKeys) > 0);

    float factors[2];
    take_factors(shared, ring.stage, factors);
    store_values<kLatentDim>(h.attention, {item, 0}, output, factors, warp_row(), item.rows, first_channel());
  }
};

DEVICE void prepare_block(const HopperParams& h, SharedMemory& shared) {
  if (thread_index() < kStages) {
    for (Barrier& third : shared.landed[thread_index()]) third.init(KeyCopier::kArrivals);
    shared.scored[thread_index()].init(kWarpgroup);
    shared.released[thread_index()].init(32 * kSummingWarps);
    publish_barriers();
  }
  if (thread_index() == 32) prefetch_map(h.q_pe), prefetch_map(h.q);
  if (kBulkCopies && thread_index() == 32) prefetch_map(h.v), prefetch_map(h.k);
  if (thread_index() == 64) prefetch_line(plan_items(h.attention) + blockIdx.x);
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) mla(const __grid_constant__ HopperParams h) {
  SharedMemory& shared = dynamic_shared<SharedMemory>();
  const WorkItem* items = plan_items(h.attention);
  const int first = uniform(first_item(h.attention)), warp = warp_index();
  prepare_block(h, shared);
  admit_next_kernel();

  if (warp < kWarpgroup / 32) {
    raise_registers<184>();
    Ring ring;
    for (int item = first; item >= 0; item = uniform(items[item].next)) score_item(h, shared, items[item], ring);
  } else {
    lower_registers<160>();
    Summer summer(h, shared, warp, first);
    for (int item = first; item >= 0; item = uniform(items[item].next)) summer.sum_item(items[item]);
  }
}
