// A consumer's steps in 16 bits. Each leaves its softmax in `weights`, and all earlier steps in `output`.
#pragma once
#include "sm90/prefill_scores.cuh"

class Consumer : public Scorer {
  Ring v_ring;
  Softmax softmax;
  Softmax::Weights weights;

  DEVICE_MEMBER void start_values() {
    const Operand<kKeys> values(&shared.v[v_ring.stage]);
    shared.v_barriers.landed[v_ring.stage].wait(v_ring.parity);
    if constexpr (!kBulkCopies) fence_async_proxy();
    pin(output);
    begin_products();
#pragma unroll
    for (int step = 0; step < kValueSteps; ++step) multiply<true, true>(output, weights[step], values.rows(step));
    commit_products();
  }

  DEVICE_MEMBER void finish_values() {
    wait_products<0>();
    pin(output);
    shared.v_barriers.released[v_ring.stage].arrive_warp();
    v_ring.advance();
  }

 public:
  using Scorer::Scorer;
  Output output;

  // Returns the softmax state of the item that has ended, and starts afresh.
  DEVICE_MEMBER OnlineSoftmax end_item() {
    const OnlineSoftmax ended = softmax.totals;
    softmax = {};
    return ended;
  }

  DEVICE_MEMBER void first_step() {
    Scores scores;
    await_keys();
    start_scores(scores);
    wait_products<0>();
    finish_scores(scores);
    softmax.absorb(scores, logit_scale(), true, weights, [](const auto&) {});
  }

  // At the start of an item, `output` is still the previous item's.
  DEVICE_MEMBER void step(bool starts_item) {
    Scores scores;
    await_keys();
    await_turn();
    start_scores(scores);
    start_values();
    pass_turn();
    wait_products<1>();
    finish_scores(scores);
    finish_values();
    softmax.absorb(scores, logit_scale(), starts_item, weights, [&](const float (&decay)[2]) {
      if (!starts_item) output.scale_rows(decay);
    });
  }

  DEVICE_MEMBER void add_last_values() {
    start_values();
    finish_values();
  }
};
