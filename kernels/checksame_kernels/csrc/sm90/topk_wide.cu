// Top-k MLA on wgmma for tiles of 64 heads; docs/topk-kernels.md has the reasons.
//
// A persistent block has four warpgroups. One scores, with most of the queries in registers; two each sum half of
// the output's channels; the last gathers the keys.
#include "sm90/results.cuh"
#include "sm90/topk_ring.cuh"

constexpr bool kSummersLoad = THREADS == 3 * kWarpgroup;
constexpr int kSteps = kDim / 16, kHeldSteps = HELD_STEPS;  // of 16 channels: all, and those of the queries in registers
constexpr int kSharedChannels = (kSteps - kHeldSteps) / 4 * 64;  // the queries' last
constexpr int kSliverSteps = (kSteps - kHeldSteps) % 4;          // their first, 0 or 1
constexpr int kScoringBarrier = 1;

struct SharedMemory {
  Stage stages[kStages];
  Panels<kRows, kSharedChannels> q;
  Sliver q_first;
  // What to multiply each row of the output by, before a stage's values are added. A ticket's first step needs
  // none, so its entry holds the factors that normalise the last ticket's output.
  float factors[kStages][kRows];
  RingState state;
  Barrier scored[kStages], due[kStages];
};
static_assert(sizeof(SharedMemory) <= SHARED_BYTES && kSliverSteps < 2);

using Scores = Accumulator<kKeys>;
using HeldQueries = uint32_t[kHeldSteps + kSliverSteps][4];

DEVICE void share_rows(float* rows, const float (&factors)[2]) {
  if (lane_column() == 0) rows[warp_row() + lane_row(0)] = factors[0], rows[warp_row() + lane_row(1)] = factors[1];
}

DEVICE void take_rows(const float* rows, float (&factors)[2]) {
  factors[0] = rows[warp_row() + lane_row(0)], factors[1] = rows[warp_row() + lane_row(1)];
}

// Loads are 16 bytes wide, and a row's four lanes then trade them into the layout of a left operand.
DEVICE void load_queries(const AttentionParams& p, const Work& work, SharedMemory& shared, HeldQueries& queries) {
  copy_queries<kDim - kSharedChannels>(p, work, shared.q);
  if constexpr (kSliverSteps) {
    const int row = thread_index() % kRows, chunk = thread_index() / kRows;
    copy_async(&shared.q_first.chunks[chunk][row], RowPlace(p, work, min(row, work.rows - 1)).in(p.q) + 16 * chunk, true);
  }
  commit_copies();
  constexpr int kLoaded = kHeldSteps + kSliverSteps;
  const int lane = thread_index();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const char* row = RowPlace(p, work, min(warp_row() + lane_row(half), work.rows - 1)).in(p.q);
#pragma unroll
    for (int step = 0; step < kLoaded; step += 2) {
      const uint4 x = __ldg(reinterpret_cast<const uint4*>(row) + 2 * step + lane % 4);
      queries[step][half] = x.x, queries[step][half + 2] = x.y, queries[step + 1][half] = x.z, queries[step + 1][half + 2] = x.w;
    }
  }
#pragma unroll
  for (int i = 0; i < kLoaded; ++i) {
    const int half = i / (kLoaded / 2), step = i % (kLoaded / 2) * 2;
    uint32_t &a = queries[step][half], &b = queries[step][half + 2], &c = queries[step + 1][half], &d = queries[step + 1][half + 2];
    trade(a, b, lane, 1), trade(c, d, lane, 1), trade(a, c, lane, 2), trade(b, d, lane, 2);
  }
  wait_copies<0>();
  fence_async_proxy();
  sync_named(kScoringBarrier, kWarpgroup);
}

DEVICE void prefetch_queries(const TopkParams& p, int ticket) {
  if (!PREFETCH || ticket >= p.tickets) return;
  const Work work = topk_work(p, ticket);
  const int row = thread_index() / 2;
  if (row < work.rows) prefetch_bytes(RowPlace(p.attention, work, row).in(p.attention.q) + thread_index() % 2 * kDim, kDim);
}

// Starts the products as two groups, of which the second is short.
DEVICE void start_scores(SharedMemory& shared, const Ring& ring, const HeldQueries& queries, Scores& scores) {
  constexpr int kFirstShared = kSteps - kSharedChannels / 16;
  const Operand<kRows> q(&shared.q);
  const Operand<kKeys> keys(&shared.stages[ring.stage]);
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    if (step == kSteps - LAST_STEPS) commit_products();
    shared.state.await_keys(ring, step);
    if (step < kSliverSteps) multiply<false, false>(scores, shared.q_first.operand(), keys.channels(step));
    else if (step == 0) multiply<false, false>(scores, queries[step], keys.channels(step));
    else if (step < kFirstShared) multiply<true, false>(scores, queries[step], keys.channels(step));
    else multiply<true, false>(scores, q.channels(step - kFirstShared), keys.channels(step));
  }
  commit_products();
}

DEVICE void mask_unlisted(Scores& scores, const StepNotes<kKeys>& notes) {
  if ((notes.live_word(0) & notes.live_word(1)) == ~0u) return;
  const uint32_t live[2] = {notes.live_word(0) >> lane_column(), notes.live_word(1) >> lane_column()};
  scores.each([&](float& x, int, int column) { x = live[column / 32] >> column % 32 & 1 ? x : minus_infinity(); });
}

DEVICE void share_weights(Stage& stage, const Scores& weights) {
  const int lane = thread_index() % 32;
  sync_named(kScoringBarrier, kWarpgroup);  // every warp has done with the panel that the weights replace
#pragma unroll
  for (int step = 0; step < kKeys / 16; ++step) {
    uint32_t rounded[4];
    weights.to_operand(step, rounded);
    store_matrices(stage.panels[kWeightsPanel].chunk(warp_row() + lane % 16, 2 * step + lane / 16), rounded);
  }
  fence_async_proxy();
}

DEVICE void score_ticket(const TopkParams& p, SharedMemory& shared, int ticket, Ring& ring) {
  HeldQueries queries;
  load_queries(p.attention, topk_work(p, ticket), shared, queries);
  prefetch_queries(p, ticket + gridDim.x);
  OnlineSoftmax softmax;
  bool first = true, last;
  do {
    // With three stages, the last step's values are due when these scores are nearly done, so that their products
    // fill the time of this step's softmax; but at once if the keys are late, to free the stage sooner.
    Barrier& last_due = shared.due[ring.previous()];
    const bool late = DEFERS && !shared.state.landed[ring.stage][0].has_passed(ring.parity);
    if (DEFERS) last_due.arrive_warp(!first && late);
    Scores scores;
    start_scores(shared, ring, queries, scores);
    const StepNotes<kKeys> notes = shared.state.notes[ring.stage];
    wait_products<1>();
    if (DEFERS) last_due.arrive_warp(!first && !late);
    wait_products<0>();
    pin(scores);

    float decay[2];
    mask_unlisted(scores, notes);
    softmax.absorb(scores, p.attention.score_scale, decay);
    if (!first) share_rows(shared.factors[ring.stage], decay);
    share_weights(shared.stages[ring.stage], scores);
    first = false, last = __any_sync(~0u, notes.last);
    shared.scored[ring.stage].arrive_if(!last);
    ring.advance();
  } while (!last);

  const Work work = topk_work(p, ticket);
  float factors[2];
  store_totals<kLatentDim>(p.attention, work, softmax, warp_row(), work.rows, factors);
  shared.state.released[ring.stage].wait(ring.parity ^ 1);  // its factors of the last lap have been read
  share_rows(shared.factors[ring.stage], factors);
  shared.scored[ring.previous()].arrive_if(true);
  if (DEFERS) shared.due[ring.previous()].arrive_warp();
}

// ptxas refuses a product of 256 columns in a block of 512 threads.
constexpr int kPieces = kSummersLoad ? 1 : 2, kPieceChannels = kLatentDim / 2 / kPieces;
using Output = Accumulator<kPieceChannels>[kPieces];

DEVICE void add_values(SharedMemory& shared, const Ring& ring, bool first, int first_channel, Output& output) {
  shared.scored[ring.stage].wait(ring.parity);
  float decay[2] = {1.f, 1.f};
  if (!first) take_rows(shared.factors[ring.stage], decay);
  if (__any_sync(~0u, decay[0] != 1.f || decay[1] != 1.f)) {
#pragma unroll
    for (auto& piece : output) piece.scale_rows(decay);
  }
  const auto* panels = shared.stages[ring.stage].panels;
  const Operand<kKeys> weights(panels + kWeightsPanel), values(panels + first_channel / 64);
#pragma unroll
  for (auto& piece : output) pin(piece);
  if (DEFERS) shared.due[ring.stage].wait(ring.parity);
  begin_products();
#pragma unroll
  for (int i = 0; i < 4 * kPieces; ++i) {
    const int piece = i % kPieces, step = i / kPieces;
    multiply<true, true>(output[piece], weights.channels(step), values.rows(piece * kPieceChannels / 16 + step));
  }
  commit_products();
}

// `load` fills the stage that these warps have left, if that is their job.
template <class Load>
DEVICE void sum_tickets(const TopkParams& p, SharedMemory& shared, Load load) {
  const int first_channel = (warp_index() / 4 - 1) * (kLatentDim / 2);
  Ring ring;
  for (int ticket = blockIdx.x; ticket < p.tickets; ticket += gridDim.x) {
    Output output;
#pragma unroll
    for (auto& piece : output) piece.clear();
    for (bool first = true, last = false; !last; first = false) {
      add_values(shared, ring, first, first_channel, output);
      last = __any_sync(~0u, shared.state.notes[ring.stage].last);
      wait_products<0>();
#pragma unroll
      for (auto& piece : output) pin(piece);
      shared.state.released[ring.stage].arrive_if(true);
      ring.advance();
      load();
    }
    const Work work = topk_work(p, ticket);
    float factors[2];
    take_rows(shared.factors[ring.stage], factors);
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      store_values<kLatentDim>(p.attention, work, output[i], factors, warp_row(), work.rows, first_channel + i * kPieceChannels);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) topk_wide(const __grid_constant__ TopkParams p) {
  SharedMemory& shared = dynamic_shared<SharedMemory>();
  shared.state.init(2 * kWarpgroup);
  if (thread_index() == 32) {
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) shared.scored[stage].init(kWarpgroup), shared.due[stage].init(4);
  }
  __syncthreads();
  admit_next_kernel();

  const int warpgroup = warp_index() / 4;
  if (warpgroup == 0) {
    raise_registers<kSummersLoad ? 184 : 192 - GATHERING_REGISTERS>();
    Ring ring;
    for (int ticket = blockIdx.x; ticket < p.tickets; ticket += gridDim.x) score_ticket(p, shared, ticket, ring);
  } else if constexpr (kSummersLoad) {
    lower_registers<160>();
    KeyLoader loader(p, shared.stages, shared.state);
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) loader.load();
    sum_tickets(p, shared, [&] { loader.load(); });
    loader.finish();
  } else if (warpgroup < 3) {
    raise_registers<160>();
    sum_tickets(p, shared, [] {});
  } else {
    lower_registers<GATHERING_REGISTERS>();
    KeyLoader(p, shared.stages, shared.state).load_all();
  }
}
