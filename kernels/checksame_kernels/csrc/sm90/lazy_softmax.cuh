// An online softmax that seldom looks for the row maximum. Its weights go to the tensor cores as `Factor`.
//
// Finding a step's row maximum and rescaling the output are a third of the softmax's instructions. So a step first
// tries the reference of the step before. Only if a row's weights then grow too large does the warp repeat the step,
// with that row's reference raised to its maximum. The other rows get the same bits as without the repeat; or, with
// `RaisesAll`, they are raised too, which makes later repeats rarer.
#pragma once
#include "sm90/wgmma.cuh"

template <class Factor, int Keys, bool RaisesAll = false>
class LazySoftmax {
  static constexpr bool kFp8 = sizeof(typename Factor::Bits) == 1;
  static constexpr int kWords = Keys / (kFp8 ? 8 : 4);  // that hold a lane's weights; they alternate between its rows
  // A new row maximum gets the weight 2^kLift, since in e4m3 weights under 2^-10 round to 0.
  static constexpr float kLift = kFp8 ? 6.f : 0.f;
  static constexpr float kLargestSum = 256.f;  // of a lane's 16-bit weights in a step. In e4m3 a weight must stay under 448.
  static constexpr float kHuge = 0x1p20f;      // from here on, the rounding error of a logit could itself be too large

 public:
  // The left operands of PV. In e4m3, each 16 keys take the order 0 1 8 9 2 3 10 11 ..., in which the lanes hold them.
  using Weights = uint32_t[kWords / 4][4];

  OnlineSoftmax totals;  // `peak` is the reference: each weight is 2^(logit - peak). `sum` is of unrounded weights.

 private:
  struct StepSums {
    float sum[2];
    uint32_t carries[2];  // in e4m3: a byte's top bit is set by a weight of 448 or NaN

    // Reading the sum in e4m3 too keeps the compiler from moving its additions past the branch.
    DEVICE_MEMBER bool overflow(int half) const {
      return kFp8 ? (carries[half] & 0x80808080) != 0 | !(sum[half] >= 0.f) : !(sum[half] < kLargestSum);
    }
  };

  // Also true for -inf, before a row's first key.
  DEVICE_MEMBER bool is_huge(int half) const { return fabsf(totals.peak[half]) >= kHuge; }

  static DEVICE_MEMBER void exponentiate(const Accumulator<Keys>& scores, const float (&scale)[2], const float (&base)[2],
                                         Weights& weights, StepSums& step) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const int half = i % 2, block = kFp8 ? i / 2 * 2 : i / 2;
      const auto weight = [&](int j) { return fast_exp2(fmaf(scores.values[block + j / 2][2 * half + j % 2], scale[half], -base[half])); };
      const float a = weight(0), b = weight(1);
      uint32_t& word = weights[i / 4][i % 4];
      float sum = a + b;
      if constexpr (kFp8) {
        const float c = weight(2), d = weight(3);
        word = floats_to_e4m3_pair(a, b) | uint32_t{floats_to_e4m3_pair(c, d)} << 16, sum += c + d;
        step.carries[half] = (i < 2 ? 0 : step.carries[half]) | (word + 0x02020202);
      } else {
        word = pack<Factor>(a, b);
      }
      step.sum[half] = i < 2 ? sum : step.sum[half] + sum;
    }
  }

 public:
  // Whether a row of this warp has no reference worth a try.
  DEVICE_MEMBER bool lacks_reference() const { return __any_sync(~0u, is_huge(0) | is_huge(1)); }

  // Turns scores into weights, for scale > 0. If earlier weights must shrink, it calls `shrink(decay)`.
  // With `fresh`, every row is raised without a try.
  template <class Shrink>
  DEVICE_MEMBER void absorb(Accumulator<Keys>& scores, float scale, bool fresh, Weights& weights, Shrink shrink) {
    StepSums step;
    float scales[2] = {scale, scale};
    bool raised[2] = {true, true};
    if (!fresh) {
      exponentiate(scores, scales, totals.peak, weights, step);
      for (int half = 0; half < 2; ++half) raised[half] = step.overflow(half) | is_huge(half);
      if (!__any_sync(~0u, raised[0] | raised[1])) {
        totals.sum[0] += step.sum[0], totals.sum[1] += step.sum[1];
        return;
      }
      for (int half = 0; half < 2; ++half) raised[half] = RaisesAll || __ballot_sync(~0u, raised[half]) >> (thread_index() & 28) & 15;
    }

    float top[2][2] = {{minus_infinity(), minus_infinity()}, {minus_infinity(), minus_infinity()}}, base[2], decay[2];
    scores.each([&](float& x, int half, int column) { top[half][column % 2] = fmaxf(top[half][column % 2], x); });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float logit = row_max(fmaxf(top[half][0], top[half][1])) * scale, before = totals.peak[half];
      if (raised[half]) totals.peak[half] = fmaxf(before, fabsf(logit) < kHuge ? logit - kLift : logit);
      base[half] = exponent_base(totals.peak[half]);
      decay[half] = fast_exp2(before - base[half]);
    }
    if (lacks_reference()) {  // round huge logits before the subtraction, as their peak was
      const float first[2] = {is_huge(0) ? scale : 1.f, is_huge(1) ? scale : 1.f};
      scores.each([&](float& x, int half, int) { x = __fmul_rn(x, first[half]); });
      for (int half = 0; half < 2; ++half) scales[half] = is_huge(half) ? 1.f : scale;
    }
    exponentiate(scores, scales, base, weights, step);
    for (int half = 0; half < 2; ++half) totals.sum[half] = fmaf(totals.sum[half], decay[half], step.sum[half]);
    shrink(decay);
  }

  // The same for a caller that applies `decay` at every step.
  DEVICE_MEMBER void absorb_with_decay(Accumulator<Keys>& scores, float scale, bool fresh, Weights& weights, float (&decay)[2]) {
    decay[0] = decay[1] = 1.f;
    absorb(scores, scale, fresh, weights, [&](const float (&by)[2]) { decay[0] = by[0], decay[1] = by[1]; });
  }
};
