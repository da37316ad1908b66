// What prefill's consumers do in every precision: take work items, compute and mask the scores, and store results.
#pragma once
#include "sm90/lazy_softmax.cuh"
#include "sm90/prefill_tiles.cuh"
#include "sm90/results.cuh"

constexpr bool kSoftCap = SOFT_CAP, kFp8Out = FP8_OUT;
constexpr bool kQueriesInRegisters = QUERIES_IN_REGISTERS;  // which frees their buffer for the next item's at once
constexpr int kTurnBarrier = 2;                             // and the next ones: a named barrier for each consumer
constexpr bool kTakesTurns = kConsumers > 1 && !kFp8Products;  // in fp8 the softmax phases are too long to keep apart
constexpr int kQkSteps = kQkDim * kFactorBytes / 32, kValueSteps = kKeys * kFactorBytes / 32;  // wgmmas

using Softmax = LazySoftmax<Factor, kKeys>;
using Scores = Accumulator<kKeys>;
using Output = Accumulator<kVDim>;

// A warpgroup's 64 rows of the block's work items.
class Scorer {
  const AttentionParams& p;
  const int consumer;
  unsigned item = ~0u;  // counts this block's items
  int first_key, steps_left;
  Ring k_ring;
  bool keys_landed = false;  // tested during the softmax of the step before, which hides the latency of the test
  KeyRange ranges[2];
  uint32_t queries[kQueriesInRegisters ? kQkSteps : 1][4];

  DEVICE_MEMBER int first_row() const { return 64 * consumer + warp_row(); }

  template <bool Add>
  DEVICE_MEMBER void multiply_keys(Scores& scores, int step) {
    const uint64_t keys = Operand<kKeys>(&shared.k[k_ring.stage]).channels(step);
    if constexpr (kQueriesInRegisters) multiply<Add, false, Factor>(scores, queries[step], keys);
    else multiply<Add, false, Factor>(scores, Operand<kRows>(shared.q[item % kQueryStages].chunk(64 * consumer, 0)).channels(step), keys);
  }

 protected:
  SharedMemory& shared;

  DEVICE_MEMBER float logit_scale() const { return kSoftCap ? p.cap : p.score_scale; }

  DEVICE_MEMBER void await_keys() const {
    if (!keys_landed) shared.k_barriers.landed[k_ring.stage].wait(k_ring.parity);
    if constexpr (!kBulkCopies) fence_async_proxy();
  }

  DEVICE_MEMBER void start_scores(Scores& scores) {
    begin_products();
    multiply_keys<false>(scores, 0);
#pragma unroll
    for (int step = 1; step < kQkSteps; ++step) multiply_keys<true>(scores, step);
    commit_products();
  }

  // Call once the products are done. Releases their operands, and applies the soft cap and the mask.
  DEVICE_MEMBER void finish_scores(Scores& scores) {
    pin(scores);
    shared.k_barriers.released[k_ring.stage].arrive_warp();
    k_ring.advance();
    --steps_left;
    if constexpr (!kQueriesInRegisters) shared.q_barriers.released[item % kQueryStages].arrive_if(steps_left == 0);

    if constexpr (kSoftCap) scores.each([&](float& x, int, int) { x = fast_tanh(x * p.score_scale); });
    if (first_key < ranges[1].first || first_key + kKeys - 1 > ranges[0].last) mask_scores(scores, first_key, ranges);
    first_key += kKeys;
    keys_landed = shared.k_barriers.landed[k_ring.stage].has_passed(k_ring.parity);
  }

 public:
  DEVICE_MEMBER Scorer(const AttentionParams& p, SharedMemory& shared, int consumer)
      : p(p), consumer(consumer), shared(shared) {}

  // Ping-pong: the consumers take turns to issue products, so that their softmax phases do not coincide.
  DEVICE_MEMBER void await_turn() const {
    if constexpr (kTakesTurns) sync_named(kTurnBarrier + consumer, 2 * kWarpgroup);
  }

  DEVICE_MEMBER void pass_turn() const {
    if constexpr (kTakesTurns) arrive_named(kTurnBarrier + (consumer == kConsumers - 1 ? 0 : consumer + 1), 2 * kWarpgroup);
  }

  DEVICE_MEMBER bool has_steps() const { return steps_left; }

  // Waits for the next item and its queries. Returns false when the work has run out.
  DEVICE_MEMBER bool begin_item() {
    const QueryRing ring = QueryRing::at(++item);
    shared.q_barriers.landed[ring.stage].wait(ring.parity);
    const Task& task = shared.tasks[item % kTaskSlots];
    first_key = task.first_key, steps_left = uniform(task.steps);
    if (!steps_left) return false;
    for (int half = 0; half < 2; ++half) ranges[half] = visible_keys(p, task.work, first_row() + lane_row(half));
    if constexpr (kQueriesInRegisters) {
      const int lane = threadIdx.x % 32;
#pragma unroll
      for (int step = 0; step < kQkSteps; ++step) {
        load_matrices(queries[step], shared.q[ring.stage].panels[step / 4].chunk(first_row() + lane % 16, step % 4 * 2 + lane / 16));
      }
      shared.q_barriers.released[ring.stage].arrive_if(true);  // by every lane, or racecheck cannot see that all have read
    } else {
      fence_async_proxy();
    }
    return true;
  }

  DEVICE_MEMBER void store_previous_item(const OnlineSoftmax& softmax, const Output& output) const {
    const Work work = shared.tasks[(item - 1) % kTaskSlots].work;
    float factors[2];
    store_totals<kVDim>(p, work, softmax, first_row(), work.rows, factors);
    store_values<kVDim, kFp8Out>(p, work, output, factors, first_row(), work.rows, 0);
  }
};
