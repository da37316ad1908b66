// A consumer's steps in e4m3. Each leaves its softmax in `weights`, and all earlier steps in `output`.
//
// An e4m3 wgmma keeps only 14 bits of its accumulator, so a long sum there would drift. Each step's PV therefore starts
// from zero in registers of its own, and is added to the output in fp32, by the instruction that also rescales it.
#pragma once
#include "sm90/fp8_weights.cuh"
#include "sm90/prefill_scores.cuh"

constexpr int kPart = kVDim == 128 ? 128 : 64;  // output channels in one product
constexpr bool kOverlaps = kVDim == 64;         // QK starts beside PV; at dim 128 it is faster to share their registers

class Consumer : public Scorer {
  Ring v_ring;
  Fp8Softmax softmax;
  float decay[2];
  uint32_t weights[kValueSteps][4];

  DEVICE_MEMBER void apply_softmax(Scores& scores) {
    wait_products<0>();
    finish_scores(scores);
    softmax.absorb(scores, logit_scale(), weights, decay);
  }

  // Adds the last step's PV to the output. Given `scores`, it starts those as soon as there are registers for them.
  template <int Part = kPart>
  DEVICE_MEMBER void add_values(Scores* scores) {
#pragma unroll
    for (int channel = 0; channel < kVDim; channel += kPart) {
      const Operand<kVDim> values(shared.v_transposed[v_ring.stage].chunk(channel, 0));
      const bool last = channel + kPart == kVDim;
      Accumulator<Part> part;
      begin_products();
      multiply<false, false, E4M3>(part, weights[0], values.channels(0));
#pragma unroll
      for (int step = 1; step < kValueSteps; ++step) multiply<true, false, E4M3>(part, weights[step], values.channels(step));
      commit_products();
      if (last && scores && kOverlaps) start_scores(*scores), pass_turn(), wait_products<1>();
      else wait_products<0>();
      pin(part);
      if (last) shared.v_barriers.released[v_ring.stage].arrive_warp(), v_ring.advance();
#pragma unroll
      for (int i = 0; i < kPart / 2; ++i) {
        float& sum = output.values[channel / 8 + i / 4][i % 4];
        sum = fmaf(sum, decay[i % 4 / 2], part.values[i / 4][i % 4]);
      }
      pin(output);
      if constexpr (Part == kKeys) {
        if (scores) *scores = part;  // QK overwrites this; it makes ptxas give both the same registers, and not spill
      }
    }
    if (scores && !kOverlaps) await_keys(), start_scores(*scores), pass_turn();
  }

  DEVICE_MEMBER void await_values() const { shared.v_barriers.landed[v_ring.stage].wait(v_ring.parity); }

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
    apply_softmax(scores);
  }

  DEVICE_MEMBER void step(bool) {
    Scores scores;
    await_values();
    if (kOverlaps) await_keys();
    await_turn();
    add_values(&scores);
    apply_softmax(scores);
  }

  DEVICE_MEMBER void add_last_values() {
    await_values();
    add_values(nullptr);
  }
};
