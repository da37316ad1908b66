// Top-k MLA on wgmma for tiles of 64 heads; docs/topk-kernels.md has the reasons.
//
// In a persistent block one warpgroup scores, with most of the queries in registers, and two each sum half of the
// output's channels. These two also gather plain keys; a fourth gathers and widens packed ones.
//
// A ticket's first step in the ring holds its queries. Once they are taken, that stage carries the last ticket's
// output on its way to memory.
#include "sm90/results.cuh"
#include "sm90/topk_ring.cuh"

constexpr bool kSummersLoad = THREADS == 3 * kWarpgroup, kDefers = kStages > 2;
constexpr int kSteps = kDim / 16, kHeldSteps = HELD_STEPS;  // of 16 channels: all, and those of the queries in registers
constexpr int kSharedChannels = (kSteps - kHeldSteps) / 4 * 64;  // the queries' last
constexpr int kFirstSteps = (kSteps - kHeldSteps) % 4;           // their first, 0 or 1
constexpr int kLastSteps = 12;                                   // still to go when the last values are due
constexpr int kScoringBarrier = 1;

struct SharedMemory {
  RingTiles tiles;
  Panels<kRows, kSharedChannels> q;
  UnswizzledOperand q_first;
  // What to multiply each row of the output by: before a stage's values are added, or at last to normalise it.
  float factors[kStages][kRows];
  RingState state;
  Barrier scored[kStages], due[kStages];
};
static_assert(sizeof(SharedMemory) <= SHARED_BYTES && kFirstSteps < 2);

using Scores = Accumulator<kKeys>;
using HeldQueries = uint32_t[kHeldSteps][4];

DEVICE void share_rows(float* rows, const float (&factors)[2]) {
  if (lane_column() == 0) rows[warp_row() + lane_row(0)] = factors[0], rows[warp_row() + lane_row(1)] = factors[1];
}

DEVICE void take_rows(const float* rows, float (&factors)[2]) {
  factors[0] = rows[warp_row() + lane_row(0)], factors[1] = rows[warp_row() + lane_row(1)];
}

DEVICE void take_queries(SharedMemory& shared, const Ring& ring, HeldQueries& queries) {
  const int row = warp_row() + thread_index() % 16, half = thread_index() % 32 / 16;
  shared.state.landed[ring.stage].wait(ring.parity);
  const auto load = [&](int step, uint32_t (&operand)[4]) {
    auto& panel = step < kSteps - 4 ? shared.tiles.stages[ring.stage].panels[step / 4] : shared.tiles.tail(ring);
    load_matrices(operand, panel.chunk(row, step % 4 * 2 + half));
  };
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {  // the held ones come last, so until then their registers are free
    const int held = step - (kSteps - kHeldSteps);
    if (held >= 0) load(kFirstSteps + held, queries[held]);
    else load(step < kFirstSteps ? 0 : kHeldSteps + step, queries[step]);
    if (held != -1) continue;
    if constexpr (kFirstSteps) store_matrices(&shared.q_first.chunks[half][row], queries[0]);
#pragma unroll
    for (int i = 0; i < kSharedChannels / 16; ++i) store_matrices(shared.q.chunk(row, 2 * i + half), queries[kFirstSteps + i]);
  }
  fence_async_proxy();
  sync_named(kScoringBarrier, kWarpgroup);
}

// Starts the products as two groups, of which the second is short.
DEVICE void start_scores(SharedMemory& shared, const Ring& ring, const HeldQueries& queries, Scores& scores) {
  constexpr int kFirstShared = kSteps - kSharedChannels / 16;
  const Operand<kRows> q(&shared.q);
  shared.state.await_keys(ring);
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const uint64_t keys = shared.tiles.keys(ring, step);
    if (step == kSteps - kLastSteps) commit_products();
    if (step < kFirstSteps) multiply<false, false>(scores, shared.q_first.operand(), keys);
    else if (step == 0) multiply<false, false>(scores, queries[step], keys);
    else if (step < kFirstShared) multiply<true, false>(scores, queries[step - kFirstSteps], keys);
    else multiply<true, false>(scores, q.channels(step - kFirstShared), keys);
  }
  commit_products();
}

DEVICE void mask_unlisted(Scores& scores, const StepNotes<kKeys>& notes) {
  if ((notes.live_word(0) & notes.live_word(1)) == ~0u) return;
  const uint32_t live[2] = {notes.live_word(0) >> lane_column(), notes.live_word(1) >> lane_column()};
  scores.each([&](float& x, int, int column) { x = live[column / 32] >> column % 32 & 1 ? x : minus_infinity(); });
}

// As OnlineSoftmax::absorb, but a warp keeps its rows' peaks while no weight exceeds 2^8. So most steps find no row
// maximum, and do not rescale the output.
DEVICE void absorb_lazily(OnlineSoftmax& softmax, Scores& scores, float scale, float (&decay)[2]) {
  float top[2] = {minus_infinity(), minus_infinity()};
  scores.each([&](float& x, int half, int) { top[half] = fmaxf(top[half], x); });
  const auto keeps = [&](int half) { return fmaf(top[half], scale, -softmax.peak[half]) <= 8.f && fabsf(softmax.peak[half]) < 0x1p20f; };
  if (__any_sync(~0u, !(keeps(0) && keeps(1)))) return softmax.absorb(scores, scale, decay);
  decay[0] = decay[1] = 1.f;
  scores.each([&](float& x, int half, int) {
    x = fast_exp2(fmaf(x, scale, -softmax.peak[half]));
    softmax.sum[half] += x;
  });
}

DEVICE void share_weights(Spare& spare, const Scores& weights) {
  const int lane = thread_index() % 32;
  if constexpr (kDim > kLatentDim) sync_named(kScoringBarrier, kWarpgroup);  // every warp has done with the RoPE part
#pragma unroll
  for (int step = 0; step < kKeys / 16; ++step) {
    uint32_t rounded[4];
    weights.to_operand(step, rounded);
    store_matrices(spare.chunk(warp_row() + lane % 16, 2 * step + lane / 16), rounded);
  }
  fence_async_proxy();
}

DEVICE void score_ticket(const TopkParams& p, SharedMemory& shared, int ticket, Ring& ring) {
  HeldQueries queries;
  take_queries(shared, ring, queries);
  shared.scored[ring.stage].arrive_if(true);
  if (kDefers) shared.due[ring.stage].arrive_warp();
  ring.advance();
  OnlineSoftmax softmax;
  bool first = true, last;
  do {
    // With three stages, the last step's values are due when these scores are nearly done, so that their products
    // fill the time of this step's softmax; but at once if the keys are late, to free the stage sooner.
    Barrier& last_due = shared.due[ring.previous()];
    const bool late = kDefers && !shared.state.landed[ring.stage].has_passed(ring.parity);
    if (kDefers) last_due.arrive_warp(!first && late);
    Scores scores;
    start_scores(shared, ring, queries, scores);
    const StepNotes<kKeys> notes = shared.state.notes[ring.stage];
    wait_products<1>();
    if (kDefers) last_due.arrive_warp(!first && !late);
    wait_products<0>();
    pin(scores);

    float decay[2];
    mask_unlisted(scores, notes);
    absorb_lazily(softmax, scores, p.attention.score_scale, decay);
    share_rows(shared.factors[ring.stage], decay);
    share_weights(shared.tiles.spares[ring.stage], scores);
    first = false, last = __any_sync(~0u, notes.last);
    shared.scored[ring.stage].arrive_if(true);
    if (kDefers) shared.due[ring.stage].arrive_warp(last);
    ring.advance();
  } while (!last);

  const Work work = topk_work(p, ticket);
  float factors[2];
  store_totals<kLatentDim>(p.attention, work, softmax, warp_row(), work.rows, factors);
  shared.state.await_free(ring);  // its factors of the last lap have been read
  share_rows(shared.factors[ring.stage], factors);
}

// ptxas refuses a product of 256 columns in a block of 512 threads.
constexpr int kPieces = kSummersLoad ? 1 : 2, kPieceChannels = kLatentDim / 2 / kPieces;
using Output = Accumulator<kPieceChannels>[kPieces];

DEVICE void add_values(SharedMemory& shared, const Ring& ring, const float (&decay)[2], int first_channel, Output& output) {
  if (__any_sync(~0u, decay[0] != 1.f || decay[1] != 1.f)) {
#pragma unroll
    for (auto& piece : output) piece.scale_rows(decay);
  }
  const Operand<kKeys> weights(&shared.tiles.spares[ring.stage]), values(shared.tiles.stages[ring.stage].panels + first_channel / 64);
#pragma unroll
  for (auto& piece : output) pin(piece);
  if (kDefers) shared.due[ring.stage].wait(ring.parity);
  begin_products();
#pragma unroll
  for (int i = 0; i < 4 * kPieces; ++i) {
    const int piece = i % kPieces, step = i / kPieces;
    multiply<true, true>(output[piece], weights.channels(step), values.rows(piece * kPieceChannels / 16 + step));
  }
  commit_products();
}

// Each warp turns its 16 rows in a panel of the stage, so that it stores whole cache lines.
DEVICE void store_output(const AttentionParams& p, const Work& work, Stage& stage, Output& output, const float (&factors)[2],
                         int first_channel) {
  auto& rows = reinterpret_cast<Tile<16, kLatentDim / 2>&>(stage.panels[warp_index() - 4]);
  const int lane = thread_index() % 32;
#pragma unroll
  for (int piece = 0; piece < kPieces; ++piece) {
    output[piece].scale_rows(factors);
#pragma unroll
    for (int step = 0; step < kPieceChannels / 16; ++step) {
      uint32_t rounded[4];
      output[piece].to_operand(step, rounded);
      store_matrices(rows.chunk(lane % 16, piece * kPieceChannels / 8 + 2 * step + lane / 16), rounded);
    }
  }
  __syncwarp();
  uint4 chunks[16];
#pragma unroll
  for (int row = 0; row < 16; ++row) chunks[row] = *reinterpret_cast<const uint4*>(rows.chunk(row, lane));
  char* first = RowPlace(p, work, 0).in(p.out) + warp_row() * p.out.head_stride + 2 * first_channel + 16 * lane;
  const int rows_left = work.rows - warp_row();
#pragma unroll
  for (int row = 0; row < 16; ++row) store_if(row < rows_left, first + row * p.out.head_stride, chunks[row]);
}

DEVICE void store_partial(const AttentionParams& p, const Work& work, const Output& output, int first_channel) {
  const int row = warp_row() + lane_row(0);
#pragma unroll
  for (int piece = 0; piece < kPieces; ++piece) {
    float* first = PartialRows<kLatentDim>(p, work).at(work.split, row) + first_channel + piece * kPieceChannels;
    store_unrounded(output[piece], {first, first + 8 * PartialRows<kLatentDim>::kRowFloats}, {row < work.rows, row + 8 < work.rows});
  }
}

// `load` fills the stage that these warps have left, if that is their job.
template <class Load>
DEVICE void sum_tickets(const TopkParams& p, SharedMemory& shared, Load load) {
  const int first_channel = (warp_index() / 4 - 1) * (kLatentDim / 2);
  Ring ring;
  float factors[2];
  const auto await_scorer = [&] {
    shared.scored[ring.stage].wait(ring.parity);
    take_rows(shared.factors[ring.stage], factors);
  };
  const auto leave_stage = [&] {
    shared.state.released[ring.stage].arrive_if(true);
    ring.advance();
    load();
  };
  shared.scored[0].wait(0);
  for (int ticket = blockIdx.x; ticket < p.tickets; ticket += gridDim.x) {
    Output output;
#pragma unroll
    for (auto& piece : output) piece.clear();
    for (bool last = false;;) {
      leave_stage();
      await_scorer();
      if (last) break;
      add_values(shared, ring, factors, first_channel, output);
      last = __any_sync(~0u, shared.state.notes[ring.stage].last);
      wait_products<0>();
#pragma unroll
      for (auto& piece : output) pin(piece);
    }
    const Work work = topk_work(p, ticket);
    if (work.splits > 1) store_partial(p.attention, work, output, first_channel);
    else store_output(p.attention, work, shared.tiles.stages[ring.stage], output, factors, first_channel);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) topk_wide(const __grid_constant__ TopkParams p) {
  SharedMemory& shared = dynamic_shared<SharedMemory>();
  if (thread_index() == 0) {
    shared.state.init(2 * kWarpgroup);
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) shared.scored[stage].init(kWarpgroup), shared.due[stage].init(4);
  }
  __syncthreads();
  admit_next_kernel();

  const int warpgroup = warp_index() / 4;
  if (warpgroup == 0) {
    raise_registers<kSummersLoad ? 184 : 144>();
    Ring ring;
    for (int ticket = blockIdx.x; ticket < p.tickets; ticket += gridDim.x) score_ticket(p, shared, ticket, ring);
    shared.scored[ring.stage].arrive_if(true);  // for the last ticket's output
  } else if constexpr (kSummersLoad) {
    lower_registers<160>();
    KeyLoader loader(p, shared.tiles, shared.state);
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) loader.load();
    sum_tickets(p, shared, [&] { loader.load(); });
    loader.finish();
  } else if (warpgroup < 3) {
    raise_registers<160>();
    sum_tickets(p, shared, [] {});
  } else {
    lower_registers<48>();
    KeyLoader(p, shared.tiles, shared.state).load_all();
  }
}
