// MLA's two products in 16 bits.
#pragma once
#include "sm90/mla_loads.cuh"
#include "sm90/results.cuh"

constexpr int kScoreRegisters = 184, kValueRegisters = 160;

struct Softmax {
  using Weights = uint32_t[kKeys / 16][4];
  OnlineSoftmax totals;

  DEVICE_MEMBER void absorb(Scores& scores, float scale, Weights& weights, float (&decay)[2]) {
    totals.absorb(scores, scale, decay);
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) scores.to_operand(step, weights[step]);
  }
};

// The score warpgroup's queries. 31 of their 36 steps of 16 channels fit in registers.
class Queries {
  uint32_t latent[kLatentDim / 16 - 1][4];

 public:
  DEVICE_MEMBER void take(SharedMemory& shared, Stage& stage) {
    const int lane = thread_index() % 32;
    share_queries(shared, &stage.panels[0]);
    const int row = thread_index() % kRows, chunk = thread_index() / kRows;
    shared.q_first.chunks[chunk][row] = *reinterpret_cast<const uint4*>(stage.panels[1].chunk(row, chunk));
#pragma unroll
    for (int step = 1; step < kLatentDim / 16; ++step) {
      load_matrices(latent[step - 1], stage.panels[1 + step / 4].chunk(warp_row() + lane % 16, step % 4 * 2 + lane / 16));
    }
  }

  // Starts the products as three groups, one for each part of the stage.
  DEVICE_MEMBER void start_scores(SharedMemory& shared, const Ring& ring, Scores& scores) const {
    const Operand<kRows> q_pe(&shared.q);
    const Operand<kKeys> keys(&shared.stages[ring.stage]);
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      shared.landed[ring.stage][part].wait(ring.parity);
      if constexpr (!kBulkCopies) fence_async_proxy();
      begin_products();
#pragma unroll
      for (int step = part * 4 * kPartPanels; step < (part + 1) * 4 * kPartPanels; ++step) {
        if (step == 0) multiply<false, false>(scores, q_pe.channels(step), keys.channels(step));
        else if (step < 4) multiply<true, false>(scores, q_pe.channels(step), keys.channels(step));
        else if (step == 4) multiply<true, false>(scores, shared.q_first.operand(), keys.channels(step));
        else multiply<true, false>(scores, latent[step - 5], keys.channels(step));
      }
      commit_products();
    }
  }
};

// A value warp's share of the output: 16 rows by half of the channels. `factors` has one entry for each row.
class Output {
  Accumulator<kLatentDim / 2> sums;
  const int warp;

  DEVICE_MEMBER int first_channel() const { return warp / 4 * (kLatentDim / 2); }

  static DEVICE_MEMBER void take_own(const float* factors, float (&own)[2]) {
    const float* row = factors + warp_row() + lane_row(0);
    own[0] = row[0], own[1] = row[8];
  }

 public:
  DEVICE_MEMBER explicit Output(int value_warp) : warp(value_warp) { sums.clear(); }

  DEVICE_MEMBER void add_values(Stage& stage, const float* factors) {
    float decay[2];
    take_own(factors, decay);
    if (__any_sync(~0u, decay[0] != 1.f || decay[1] != 1.f)) sums.scale_rows(decay);

    const Operand<kKeys> weights(stage.panels), values(stage.panels + 1 + first_channel() / 64);
    pin(sums);
    begin_products();
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) multiply<true, true>(sums, weights.channels(step), values.rows(step));
    commit_products();
    wait_products<0>();
    pin(sums);
  }

  DEVICE_MEMBER void store(const AttentionParams& p, const Work& work, const float* factors) const {
    float own[2];
    take_own(factors, own);
    store_values<kLatentDim>(p, work, sums, own, warp_row(), work.rows, first_channel());
  }
};
