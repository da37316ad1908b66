// A consumer's steps in e4m3. Each leaves its softmax in `weights`, and all earlier steps in `output`.
//
// An e4m3 wgmma keeps only 14 bits of its accumulator, so a long sum there would drift. Each step's PV therefore starts
// from zero in registers of its own, and is added to the output in fp32, by the instruction that also rescales it.
#pragma once
#include "sm90/prefill_scores.cuh"

constexpr bool kOverlaps = kVDim <= 128;       // there are registers for QK beside the whole of PV
constexpr int kPart = kVDim % 128 ? 64 : 128;  // output channels in one product

class Consumer : public Scorer {
  using Part = Accumulator<kPart>;

  Ring v_ring;
  bool values_landed = false;
  Softmax softmax;
  Softmax::Weights weights;
  float decay[2];

  DEVICE_MEMBER void await_values() const {
    if (!values_landed) shared.v_barriers.landed[v_ring.stage].wait(v_ring.parity);
  }

  DEVICE_MEMBER void start_part(Part& part, int channel) {
    const Operand<kVDim> values(shared.v_transposed[v_ring.stage].chunk(channel, 0));
    begin_products();
    multiply<false, false, E4M3>(part, weights[0], values.channels(0));
#pragma unroll
    for (int step = 1; step < kValueSteps; ++step) multiply<true, false, E4M3>(part, weights[step], values.channels(step));
    commit_products();
  }

  template <int Pending>
  DEVICE_MEMBER void finish_part(Part& part, int channel) {
    wait_products<Pending>();
    pin(part);
    if (channel + kPart == kVDim) shared.v_barriers.released[v_ring.stage].arrive_warp(), v_ring.advance();
  }

  DEVICE_MEMBER void add_part(const Part& part, int channel) {
#pragma unroll
    for (int i = 0; i < kPart / 2; ++i) {
      float& sum = output.values[channel / 8 + i / 4][i % 4];
      sum = fmaf(sum, decay[i % 4 / 2], part.values[i / 4][i % 4]);
    }
    pin(output);
  }

  DEVICE_MEMBER void add_values(Part& part) {
    await_values();
#pragma unroll
    for (int channel = 0; channel < kVDim; channel += kPart) {
      start_part(part, channel);
      finish_part<0>(part, channel);
      add_part(part, channel);
    }
  }

  DEVICE_MEMBER void apply_softmax(Scores& scores, bool starts_item) {
    values_landed = shared.v_barriers.landed[v_ring.stage].has_passed(v_ring.parity);
    softmax.absorb_with_decay(scores, logit_scale(), starts_item, weights, decay);
  }

  DEVICE_MEMBER void score_alone(Scores& scores, bool starts_item) {
    await_keys();
    start_scores(scores);
    wait_products<0>();
    finish_scores(scores);
    apply_softmax(scores, starts_item);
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
    score_alone(scores, true);
  }

  DEVICE_MEMBER void step(bool starts_item) {
    Scores scores;
    Part part;
    if constexpr (kOverlaps) {
      await_values();
      await_keys();
      start_part(part, 0);
      start_scores(scores);
      finish_part<1>(part, 0);
      if (starts_item) add_part(part, 0);
      wait_products<0>();
      finish_scores(scores);
      if (!starts_item) add_part(part, 0);  // here the compiler spreads it among the exponentials, which leave room
      apply_softmax(scores, starts_item);
    } else {
      add_values(part);
      // QK overwrites this; it makes ptxas give both the same registers, and not spill.
      if constexpr (kPart == kKeys) scores.each([&](float& x, int half, int column) { x = part.values[column / 8][2 * half + column % 2]; });
      score_alone(scores, starts_item);
    }
  }

  DEVICE_MEMBER void add_last_values() {
    Part part;
    add_values(part);
  }
};
