// MLA's two products on e4m3 queries and an e4m3 cache.
//
// An e4m3 wgmma cannot read V transposed. So the output is computed transposed instead, as V^T P^T: ldmatrix turns V
// into a left operand in registers. Such a wgmma also keeps only 14 bits of its accumulator, so each step's PV starts
// from zero, and is added to the output in fp32.
#pragma once
#include "sm90/lazy_softmax.cuh"
#include "sm90/mla_loads.cuh"
#include "sm90/results.cuh"

constexpr int kScoreRegisters = 104, kValueRegisters = 192;

struct Softmax : LazySoftmax<E4M3, kKeys, true> {
  DEVICE_MEMBER void absorb(Scores& scores, float scale, Weights& weights, float (&decay)[2]) {
    absorb_with_decay(scores, scale, lacks_reference(), weights, decay);
  }
};

// The score warpgroup's queries, in steps of 32 channels: two for RoPE, then the latent ones. The last panels stay in
// shared memory, for want of registers.
class Queries {
  static constexpr int kSteps = 2 + kLatentDim / 32, kOwnSteps = kSteps - 4 * kSharedQueryPanels;
  uint32_t own[kOwnSteps][4];

  // Skips the unused half of the RoPE panel.
  static DEVICE_MEMBER int place(int step) { return step < 2 ? step : step + 2; }

 public:
  DEVICE_MEMBER void take(SharedMemory& shared, Stage& stage) {
    const int lane = thread_index() % 32;
    share_queries(shared, &stage.panels[kPanels - kSharedQueryPanels]);
#pragma unroll
    for (int step = 0; step < kOwnSteps; ++step) {
      load_matrices(own[step], stage.panels[place(step) / 4].chunk(warp_row() + lane % 16, place(step) % 4 * 2 + lane / 16));
    }
  }

  DEVICE_MEMBER void start_scores(SharedMemory& shared, const Ring& ring, Scores& scores) const {
    const Operand<kRows> rest(&shared.q);
    const Operand<kKeys> keys(&shared.stages[ring.stage]);
    shared.landed[ring.stage][0].wait(ring.parity);
    if constexpr (!kBulkCopies) fence_async_proxy();
    begin_products();
    multiply<false, false, E4M3>(scores, own[0], keys.channels(0));
#pragma unroll
    for (int step = 1; step < kSteps; ++step) {
      if (step < kOwnSteps) multiply<true, false, E4M3>(scores, own[step], keys.channels(place(step)));
      else multiply<true, false, E4M3>(scores, rest.channels(step - kOwnSteps), keys.channels(place(step)));
    }
    commit_products();
  }
};

// A value warp's share of the output: all rows by 64 channels. `factors` has one entry for each row.
class Output {
  static constexpr int kChunks = 4;  // of 16 channels
  // The columns are the tile's rows. A lane's two accumulator rows are the channels 2 (lane / 4) and the next.
  Accumulator<kRows> sums[kChunks];
  const int warp;

  DEVICE_MEMBER void rescale(const float* factors) {
    const float2 two = reinterpret_cast<const float2*>(factors)[thread_index() % 32];
    const uint32_t changed = __ballot_sync(~0u, two.x != 1.f || two.y != 1.f);  // four bits for each block of rows
    if (!changed) return;
#pragma unroll
    for (int block = 0; block < kRows / 8; ++block) {
      if (!(changed >> 4 * block & 15)) continue;
      const float2 decay = *reinterpret_cast<const float2*>(factors + 8 * block + lane_column());
#pragma unroll
      for (int i = 0; i < 4 * kChunks; ++i) sums[i / 4].values[block][i % 4] *= i % 2 ? decay.y : decay.x;
    }
  }

  // ldmatrix gives a lane two keys by two channels in each register.
  DEVICE_MEMBER void load_values(Stage& stage, int chunk, uint32_t (&m)[2][4]) const {
#pragma unroll
    for (int step = 0; step < 2; ++step) {
      load_matrices_transposed(m[step], stage.panels[1 + warp / 2].chunk(32 * step + thread_index() % 32, warp % 2 * kChunks + chunk));
    }
  }

 public:
  DEVICE_MEMBER explicit Output(int value_warp) : warp(value_warp) {
#pragma unroll
    for (auto& chunk : sums) chunk.clear();
  }

  DEVICE_MEMBER void add_values(Stage& stage, const float* factors) {
    const Operand<kRows> weights(stage.panels);
    uint32_t m[2][4];
    rescale(factors);
    load_values(stage, 0, m);
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      uint32_t values[2][4];
      Accumulator<kRows> part;
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i / 4][i % 4] = __byte_perm(m[i / 4][i & 2], m[i / 4][(i & 2) + 1], i % 2 ? 0x7531 : 0x6420);
      begin_products();
      multiply<false, false, E4M3>(part, values[0], weights.channels(0));
      multiply<true, false, E4M3>(part, values[1], weights.channels(1));
      commit_products();
      if (chunk + 1 < kChunks) load_values(stage, chunk + 1, m);
      wait_products<0>();
      pin(part);
#pragma unroll
      for (int i = 0; i < 32; ++i) sums[chunk].values[i / 4][i % 4] += part.values[i / 4][i % 4];
      pin(sums[chunk]);
    }
  }

  DEVICE_MEMBER void store(const AttentionParams& p, const Work& work, const float* factors) const {
    const int channel = 64 * warp + 2 * lane_row(0);
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) {
      const int row = i / 2 * 8 + lane_column() + i % 2;
      if (row >= work.rows) continue;
      const auto pair = [&](int chunk) { return float2{sums[chunk].values[i / 2][i % 2], sums[chunk].values[i / 2][i % 2 + 2]}; };
      if (work.splits > 1) {
        float2* target = reinterpret_cast<float2*>(PartialRows<kLatentDim>(p, work).at(work.split, row) + channel);
#pragma unroll
        for (int chunk = 0; chunk < kChunks; ++chunk) target[8 * chunk] = pair(chunk);
      } else {
        uint32_t* target = reinterpret_cast<uint32_t*>(RowPlace(p, work, row).in(p.out) + 2 * channel);
        const float factor = factors[row];
#pragma unroll
        for (int chunk = 0; chunk < kChunks; ++chunk) target[8 * chunk] = pack<Element>(pair(chunk).x * factor, pair(chunk).y * factor);
      }
    }
  }
};
