// Online softmax on tensor-core fragments, whose layout mma.sync and wgmma share.
#pragma once
#include "common/work.cuh"

// A warp's 16 x Columns floats. In block b of 8 columns, a lane holds columns 8b + 2 (lane % 4) + {0, 1}:
// of row lane / 4 in values[b][0..1], and of the row 8 below in values[b][2..3].
template <int Columns>
struct Accumulator {
  static constexpr int kBlocks = Columns / 8;
  float values[kBlocks][4];

  // Calls f(value, half, column): `half` picks one of the lane's two rows, and `column` omits lane_column().
  template <class F>
  DEVICE_MEMBER void each(F f) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
#pragma unroll
      for (int i = 0; i < 4; ++i) f(values[block][i], i / 2, block * 8 + i % 2);
    }
  }

  DEVICE_MEMBER void clear() {
    each([](float& x, int, int) { x = 0.f; });
  }

  DEVICE_MEMBER void scale_rows(const float (&factors)[2]) {
    each([&](float& x, int half, int) { x *= factors[half]; });
  }

  // Columns [16 step, 16 step + 16), rounded, as the left operand of the next product.
  DEVICE_MEMBER void to_operand(int step, uint32_t (&operand)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* pair = &values[2 * step + i / 2][i % 2 * 2];
      operand[i] = pack<Element>(pair[0], pair[1]);
    }
  }
};

DEVICE int lane_row(int half) { return thread_index() % 32 / 4 + 8 * half; }
DEVICE int lane_column() { return thread_index() % 4 * 2; }

// Over the four lanes that share a row.
DEVICE float row_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(~0u, x, 1));
  return fmaxf(x, __shfl_xor_sync(~0u, x, 2));
}

DEVICE float row_sum(float x) {
  x += __shfl_xor_sync(~0u, x, 1);
  return x + __shfl_xor_sync(~0u, x, 2);
}

// What to subtract from logits whose largest is `peak`: never -inf, as -inf - -inf is NaN.
DEVICE float exponent_base(float peak) { return peak == minus_infinity() ? 0.f : peak; }

template <int Keys>
DEVICE void mask_scores(Accumulator<Keys>& scores, int first_key, const KeyRange (&ranges)[2]) {
  const int origin = first_key + lane_column();
  if (origin < max(ranges[0].first, ranges[1].first)) {  // only under a window
    scores.each([&](float& x, int half, int column) { x = column < ranges[half].first - origin ? minus_infinity() : x; });
  }
  scores.each([&](float& x, int half, int column) { x = column > ranges[half].last - origin ? minus_infinity() : x; });
}

// The running state of a lane's two rows, in base-2 logits. `sum` covers this lane's columns only.
struct OnlineSoftmax {
  float peak[2] = {minus_infinity(), minus_infinity()};
  float sum[2] = {0.f, 0.f};

  // Turns scores into the weights 2^(scale * score - peak), for scale > 0. Earlier weights shrink by `decay`.
  template <int Keys>
  DEVICE_MEMBER void absorb(Accumulator<Keys>& scores, float scale, float (&decay)[2]) {
    float top[2] = {minus_infinity(), minus_infinity()}, base[2];
    scores.each([&](float& x, int half, int) { top[half] = fmaxf(top[half], x); });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float new_peak = fmaxf(peak[half], row_max(top[half]) * scale);
      base[half] = exponent_base(new_peak);
      decay[half] = fast_exp2(peak[half] - base[half]);
      peak[half] = new_peak;
      sum[half] *= decay[half];
    }
    // Fused, the top score's exponent is the rounding error of its peak, which for huge logits would overflow.
    if (scale != 1.f && fmaxf(fabsf(base[0]), fabsf(base[1])) > 0x1p20f) {
      scores.each([&](float& x, int, int) { x = __fmul_rn(x, scale); });
      scale = 1.f;
    }
    scores.each([&](float& x, int half, int) {
      x = fast_exp2(fmaf(x, scale, -base[half]));
      sum[half] += x;
    });
  }
};
