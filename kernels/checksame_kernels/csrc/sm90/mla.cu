// MLA on wgmma. A persistent block runs 64 rows of each of its work items; docs/kernel-design.md has the reasons.
//
// The score warpgroup keeps the queries in registers, and computes QK and the softmax. Two value warpgroups compute PV,
// each for half of the output's channels. They also issue the loads, except in fp8, which has a producer warpgroup.
// Each stage of the ring goes round three mbarriers:
//
//             loading warps               score warpgroup                value warps
//        +--> TMA or cp.async --landed--> S = Q K^T, softmax --scored--> O = decay O + P V --released--+
//        |    fills the stage             P replaces the RoPE panel,     V is the latent panels        |
//        |                                decay goes to factors[stage]                                 |
//        +---------------------------------------------------------------------------------------------+
//
//   barrier    arrivals                                         who waits
//   landed     the loads' bytes, one barrier for each part      the score warpgroup
//   scored     the 128 score threads                            the value warps
//   released   the 256 value threads                            the loading warps
//
// An item of n steps takes n + 1 stages, the first for its queries:
//
//   stage      | Q          | K 0        | ... | K n-1      | the next item's Q
//   score      | takes Q    | P 0        |     | P n-1      | factors = 1 / row sum
//   value      | -          | O += P V   |     | O += P V   | stores O * factors
//
// A stage of queries needs no decay, so its `factors` carry the previous item's normalisation. The score warpgroup waits
// for that stage's `released` before it writes them, and announces them with the last step's `scored`.
#if FP8_PRODUCTS
#include "sm90/mla_products_fp8.cuh"
#else
#include "sm90/mla_products.cuh"
#endif

constexpr int kScoreBarrier = 1;

DEVICE void take_queries(SharedMemory& shared, const Ring& ring, Queries& queries) {
  for (const Barrier& part : shared.landed[ring.stage]) part.wait(ring.parity);
  queries.take(shared, shared.stages[ring.stage]);
  fence_async_proxy();
  sync_named(kScoreBarrier, kWarpgroup);
  shared.scored[ring.stage].arrive_if(true);
}

DEVICE void share_factors(SharedMemory& shared, int stage, const float (&factors)[2]) {
  float* row = shared.factors[stage] + warp_row() + lane_row(0);
  if (lane_column() == 0) row[0] = factors[0], row[8] = factors[1];
}

// The softmax of one work item, a step at a time.
class ItemSoftmax {
  int last_key[2];  // of each row, counted from this lane's first column in the step

 public:
  Softmax state;

  DEVICE_MEMBER ItemSoftmax(const AttentionParams& p, const WorkItem& item) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      last_key[half] = visible_keys(p, {item, 0}, warp_row() + lane_row(half)).last - item.key_begin - lane_column();
    }
  }

  // Masks the scores, and leaves their weights and the output's decay in the stage.
  DEVICE_MEMBER void write_weights(Scores& scores, float scale, SharedMemory& shared, int stage) {
    if (last_key[0] < kKeys - 7) {
      scores.each([&](float& x, int half, int column) { x = column > last_key[half] ? minus_infinity() : x; });
    }
    last_key[0] -= kKeys, last_key[1] -= kKeys;
    Softmax::Weights weights;
    float decay[2];
    state.absorb(scores, scale, weights, decay);

    const int lane = thread_index() % 32;
    sync_named(kScoreBarrier, kWarpgroup);  // every warp has done with the panel that the weights replace
#pragma unroll
    for (int step = 0; step < sizeof(weights) / 16; ++step) {
      store_matrices(shared.stages[stage].panels[0].chunk(warp_row() + lane % 16, 2 * step + lane / 16), weights[step]);
    }
    share_factors(shared, stage, decay);
    fence_async_proxy();
  }
};

DEVICE void score_item(const HopperParams& h, SharedMemory& shared, const WorkItem& item, Ring& ring) {
  const AttentionParams& p = h.attention;
  ItemSoftmax softmax(p, item);
  int keys_left = uniform(item.key_end - item.key_begin);
  Queries queries;
  take_queries(shared, ring, queries);

  bool owed = false;  // the value warps have yet to hear of the last step's weights
  do {
    Barrier& last_scored = shared.scored[ring.stage];
    ring.advance();
    // They hear when these scores are nearly done, so that their products fill the time of this step's softmax;
    // but at once if the keys are late, to free the stage sooner. In fp8 the value warps set the pace, and never wait.
    const bool late = kFp8 || !shared.landed[ring.stage][0].has_passed(ring.parity);
    last_scored.arrive_if(owed && late);
    Scores scores;
    queries.start_scores(shared, ring, scores);
    wait_products<1>();
    last_scored.arrive_if(owed && !late);
    wait_products<0>();
    pin(scores);
    softmax.write_weights(scores, p.score_scale, shared, ring.stage);
    owed = true;
  } while ((keys_left -= kKeys) > 0);

  float factors[2];
  store_totals<kLatentDim>(p, {item, 0}, softmax.state.totals, warp_row(), item.rows, factors);
  Barrier& last_scored = shared.scored[ring.stage];
  ring.advance();
  shared.released[ring.stage].wait(ring.parity ^ 1);  // its factors of the last lap have been read
  share_factors(shared, ring.stage, factors);
  last_scored.arrive_if(true);
}

// A value warp's way round the ring. A stage is refilled when these warps have left it.
class ValueWarp {
  const HopperParams& h;
  SharedMemory& shared;
  const int warp;
  Loader loader;
  Ring ring;

  DEVICE_MEMBER int loading_warp() const { return warp % kLoadingWarps; }
  DEVICE_MEMBER bool loads() const { return !kHasProducer && KeyCopier::has_share(h, loading_warp()); }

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

 public:
  DEVICE_MEMBER ValueWarp(const HopperParams& h, SharedMemory& shared, int warp, int first_item)
      : h(h), shared(shared), warp(warp), loader(first_item) {
    if (!loads()) return;
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) {
      loader.prepare(h, loading_warp());
      if (loader.has_load()) loader.load(h, shared, stage, loading_warp());
    }
  }

  DEVICE_MEMBER void run_item(const WorkItem& item) {
    int keys_left = uniform(item.key_end - item.key_begin);
    enter_stage();  // that of the queries
    leave_stage();

    Output output(warp - 4);
    do {
      enter_stage();
      output.add_values(shared.stages[ring.stage], shared.factors[ring.stage]);
      leave_stage();
    } while ((keys_left -= kKeys) > 0);
    output.store(h.attention, {item, 0}, shared.factors[ring.stage]);
  }
};

DEVICE void run_producer(const HopperParams& h, SharedMemory& shared, int warp, int first_item) {
  if (!KeyCopier::has_share(h, warp)) return;
  Loader loader(first_item);
  for (Ring ring; loader.prepare(h, warp), loader.has_load(); ring.advance()) {
    shared.released[ring.stage].wait(ring.parity ^ 1);
    loader.load(h, shared, ring.stage, warp);
  }
  commit_copies();
  wait_copies<0>();
}

DEVICE void prepare_block(const HopperParams& h, SharedMemory& shared) {
  if (thread_index() < kStages) {
    for (Barrier& part : shared.landed[thread_index()]) part.init(KeyCopier::kArrivals);
    shared.scored[thread_index()].init(kWarpgroup);
    shared.released[thread_index()].init(32 * kValueWarps);
    publish_barriers();
  }
  if (thread_index() == 32) prefetch_map(h.q_pe), prefetch_map(h.q);
  if (kBulkCopies && thread_index() == 32) prefetch_map(h.v), prefetch_map(h.k);
  if (thread_index() == 64) prefetch_line(plan_items(h.attention) + blockIdx.x);
  __syncthreads();
}

template <int Count>
DEVICE void set_registers() {
  if constexpr (Count * THREADS > 65536) raise_registers<Count>();
  else lower_registers<Count>();
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) mla(const __grid_constant__ HopperParams h) {
  SharedMemory& shared = dynamic_shared<SharedMemory>();
  const WorkItem* items = plan_items(h.attention);
  const int first = uniform(first_item(h.attention)), warp = warp_index();
  prepare_block(h, shared);
  admit_next_kernel();

  if (warp < kWarpgroup / 32) {
    set_registers<kScoreRegisters>();
    Ring ring;
    for (int item = first; item >= 0; item = uniform(items[item].next)) score_item(h, shared, items[item], ring);
  } else if (kHasProducer && warp >= 4 + kValueWarps) {
    set_registers<24>();
    run_producer(h, shared, warp % kLoadingWarps, first);
  } else {
    set_registers<kValueRegisters>();
    ValueWarp values(h, shared, warp, first);
    for (int item = first; item >= 0; item = uniform(items[item].next)) values.run_item(items[item]);
  }
}
