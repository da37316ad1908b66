// Paged attention and MLA, prefill and decode, on mma.sync. A block runs one work item for one KV head.
#include "sm80/loads.cuh"
#include "sm80/masks.cuh"
#include "sm80/results.cuh"

// Masks must come after this: a soft cap would turn -inf into a finite logit.
DEVICE void to_logits(const AttentionParams& p, Scores& scores) {
  scores.each([&](float& x, int, int) { x = __fmul_rn(x, p.score_scale); });
  if (p.cap != 0.f) scores.each([&](float& x, int, int) { x = p.cap * fast_tanh(x); });
}

DEVICE void attend(const AttentionParams& p, const Work& work, SharedMemory& shared, Output& output,
                   OnlineSoftmax& softmax) {
  const WarpPlace warp;
  const KeySteps key_steps(p, work);
  const int steps = key_steps.count();
  const Mask mask(p, work, warp.row);

  // Every step commits one group of copies, empty or not, so that a fixed count of them is in flight.
  KeyLoader loader(p, work, key_steps);
  const auto prefetch = [&](int step) {
    if (step < steps) loader.load_next(shared.loop.ring.stages[step % kStages]);
    commit_copies();
  };
  if (steps > 0) load_queries(p, work, shared.loop.q);
  for (int step = 0; step < kStages - 1; ++step) prefetch(step);
  if constexpr (kFusedRope) shared.loop.rope.prepare(p.rotation);

  for (int step = 0; step < steps; ++step) {
    wait_copies<kStages - 2>();
    if (kFp8Query && step == 0) widen_queries(shared.loop.q);
    __syncthreads();  // this step's keys have landed, and the last step's stage is free
    prefetch(step + kStages - 1);
    const KeyStep keys = key_steps[step];
    auto& operands = ready_operands(p, work, shared.loop, step, keys);
    if (warp.row >= work.rows) continue;

    Scores scores;
    float decay[2];
    multiply_keys(scores, shared.loop.q, operands.k, warp);
    to_logits(p, scores);
    mask.apply(scores, keys.first_key + warp.key, keys.end_key);
    softmax.absorb(scores, 1.f, decay);
    output.scale_rows(decay);
    multiply_values(output, scores, operands.values(), warp);
  }
}

// A split tile is merged by whichever of its blocks finishes last, so no block waits for another.
DEVICE void merge_if_last(const AttentionParams& p, const Work& work, SharedMemory& shared) {
  const PartialRows<kVDim> partials(p, work);
  __syncthreads();
  if (threadIdx.x == 0) shared.finish.merges = arrives_last(p, work);
  __syncthreads();
  if (!shared.finish.merges) return;
  for_each_quad(work, [&](int row, int channel) {
    const Partial total = work.splits <= 4 ? partials.merged<4>(work.splits, row, channel)
                                           : partials.merged<17>(work.splits, row, channel);
    store_output(p, work, row, channel, total);
  });
}

extern "C" __global__ void __launch_bounds__(kThreads, RESIDENT) attention(const __grid_constant__ AttentionParams p) {
  SharedMemory& shared = dynamic_shared<SharedMemory>();
  // The plan has room for an item for every block, so the first one can be read beside the count.
  Work work = work_for(p, blockIdx.x);
  const int tickets = ticket_count(p);

  // A fresh launch has a block for each ticket; a captured one meets plans of any size.
  for (int ticket = blockIdx.x; ticket < tickets;) {
    Output output;
    OnlineSoftmax softmax;
    output.clear();
    attend(p, work, shared, output, softmax);
    store_results(p, work, shared, output, softmax);
    if (work.splits > 1) merge_if_last(p, work, shared);

    ticket += gridDim.x;
    if (ticket >= tickets) break;
    work = work_for(p, ticket);
    __syncthreads();
  }
}
