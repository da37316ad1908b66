// The online softmax of the fp8 kernels, whose weights go to the tensor cores as e4m3.
//
// With products twice as fast, the softmax sets the pace, and finding each step's row maximum is a third of it. So a
// step first tries the reference of the step before, which leaves a weight room to grow sevenfold. Only if one then
// saturates does the warp find the new maximum and repeat the step.
#pragma once
#include "sm90/wgmma.cuh"

class Fp8Softmax {
  static constexpr float kLift = 6.f;     // a new row maximum gets the weight 2^kLift; weights under 2^-10 round to 0
  static constexpr float kHuge = 0x1p20f;  // from here on, the rounding error of a logit could itself saturate a weight

  // Also true for -inf, before a row's first key.
  DEVICE_MEMBER bool is_huge() const { return fmaxf(fabsf(totals.peak[0]), fabsf(totals.peak[1])) >= kHuge; }

  // Raises the reference to this step's row maximum.
  template <int Keys>
  DEVICE_MEMBER void raise(Accumulator<Keys>& scores, float scale, float (&decay)[2]) {
    float top[2][2] = {{minus_infinity(), minus_infinity()}, {minus_infinity(), minus_infinity()}};
    scores.each([&](float& x, int half, int column) { top[half][column % 2] = fmaxf(top[half][column % 2], x); });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float logit = row_max(fmaxf(top[half][0], top[half][1])) * scale;
      const float peak = fmaxf(totals.peak[half], fabsf(logit) < kHuge ? logit - kLift : logit);
      decay[half] = fast_exp2(totals.peak[half] - exponent_base(peak));
      totals.peak[half] = peak, totals.sum[half] *= decay[half];
    }
  }

  // Returns whether a weight of this lane is 448 or NaN.
  template <int Keys>
  static DEVICE_MEMBER bool exponentiate(const Accumulator<Keys>& scores, float scale, const float (&base)[2],
                                         uint32_t (&weights)[Keys / 32][4], float (&sums)[2]) {
    uint32_t carries = 0;
#pragma unroll
    for (int i = 0; i < Keys / 8; ++i) {
      float four[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) four[j] = fast_exp2(fmaf(scores.values[i / 2 * 2 + j / 2][i % 2 * 2 + j % 2], scale, -base[i % 2]));
      sums[i % 2] += (four[0] + four[1]) + (four[2] + four[3]);
      weights[i / 4][i % 4] = floats_to_e4m3_pair(four[0], four[1]) | uint32_t{floats_to_e4m3_pair(four[2], four[3])} << 16;
      carries |= weights[i / 4][i % 4] + 0x02020202;
    }
    return carries & 0x80808080;
  }

 public:
  OnlineSoftmax totals;  // `peak` is the reference: each weight is 2^(logit - peak). `sum` is of unrounded weights.

  // Turns scores into left operands of 32 keys each, for scale > 0. Earlier weights shrink by `decay`.
  // Within each 16, the keys take the order 0 1 8 9 2 3 10 11 ..., in which the lanes hold them.
  template <int Keys>
  DEVICE_MEMBER void absorb(Accumulator<Keys>& scores, float scale, uint32_t (&weights)[Keys / 32][4], float (&decay)[2]) {
    if (!__any_sync(~0u, is_huge())) {
      float sums[2] = {totals.sum[0], totals.sum[1]};
      const bool saturated = exponentiate(scores, scale, totals.peak, weights, sums);
      // Testing the sums as well keeps the compiler from moving their additions past the branch.
      if (!__any_sync(~0u, saturated | !(sums[0] + sums[1] >= 0.f))) {
        totals.sum[0] = sums[0], totals.sum[1] = sums[1], decay[0] = decay[1] = 1.f;
        return;
      }
    }
    raise(scores, scale, decay);
    if (__any_sync(~0u, is_huge())) {
      scores.each([&](float& x, int, int) { x = __fmul_rn(x, scale); });
      scale = 1.f;
    }
    exponentiate(scores, scale, {exponent_base(totals.peak[0]), exponent_base(totals.peak[1])}, weights, totals.sum);
  }
};
