// Split-KV: the partial results over a part of a row's keys, their layout in the workspace, and their merge.
#pragma once
#include "common/softmax.cuh"

// Four channels of one row: `peak` is the row maximum, `weighted` the sum of v * 2^(logit - peak), and `sum` that of
// the weights.
struct Partial {
  float peak = minus_infinity(), sum = 0.f;
  float4 weighted = {0.f, 0.f, 0.f, 0.f};
};

// Adds `parts` to `total`. Always in index order, so the bits do not depend on which part finished first.
template <int Count>
DEVICE void combine(Partial& total, const Partial (&parts)[Count]) {
  float peak = total.peak;
#pragma unroll
  for (const Partial& part : parts) peak = fmaxf(peak, part.peak);
  const float base = exponent_base(peak);
  Partial result;
  const auto add = [&](const Partial& part) {
    const float weight = fast_exp2(part.peak - base);
    result.sum += weight * part.sum;
    result.weighted.x += weight * part.weighted.x;
    result.weighted.y += weight * part.weighted.y;
    result.weighted.z += weight * part.weighted.z;
    result.weighted.w += weight * part.weighted.w;
  };
  add(total);
#pragma unroll
  for (const Partial& part : parts) add(part);
  result.peak = peak;
  total = result;
}

DEVICE float natural_lse(float peak, float sum) { return (peak + log2f(sum)) * kLn2; }

// The factor that turns the weighted sum into the output. A row that saw no key gives 0.
DEVICE float normaliser(const AttentionParams& p, float sum) { return sum == 0.f ? 0.f : p.v_scale / sum; }

// A sink is one more logit, with no value.
DEVICE void add_sink(const AttentionParams& p, const RowPlace& place, Partial& total) {
  if (p.sinks) combine(total, {Partial{p.sinks[place.head] * kLog2E, 1.f}});
}

// Scales four channels that are already rounded to 16 bits, and packs them as e4m3.
DEVICE uint32_t fp8_output(const AttentionParams& p, uint32_t low, uint32_t high) {
  return narrow_to_e4m3<OutElement>(low, high, [&](float x) { return x * p.out_scale; });
}

DEVICE void store_output(const AttentionParams& p, const Work& work, int row, int channel, Partial total) {
  const RowPlace place(p, work, row);
  add_sink(p, place, total);
  if (channel == 0) *reinterpret_cast<float*>(place.in(p.lse)) = natural_lse(total.peak, total.sum);

  const float factor = normaliser(p, total.sum);
  const float4 v = total.weighted;
  const uint2 pairs = {pack<OutElement>(v.x * factor, v.y * factor), pack<OutElement>(v.z * factor, v.w * factor)};
  if (p.fp8_out) *reinterpret_cast<uint32_t*>(place.in(p.out) + channel) = fp8_output(p, pairs.x, pairs.y);
  else *reinterpret_cast<uint2*>(place.in(p.out) + 2 * channel) = pairs;
}

// The workspace: [tile][split][KV head][row] rows of Dim weighted values, the peak, the sum, and padding.
template <int Dim>
struct PartialRows {
  static constexpr int kRowFloats = Dim + 8;
  float* first;
  int64_t split_stride;

  DEVICE_MEMBER PartialRows(const AttentionParams& p, const Work& work)
      : first(p.partials + (int64_t{work.first_partial} * p.kv_heads.value + work.kv_head * work.rows) * kRowFloats),
        split_stride(int64_t{work.rows} * p.kv_heads.value * kRowFloats) {}

  DEVICE_MEMBER float* at(int split, int row) const { return first + split * split_stride + row * kRowFloats; }

  DEVICE_MEMBER void store(int split, int row, int channel, const Partial& part) const {
    *reinterpret_cast<float4*>(at(split, row) + channel) = part.weighted;
    if (channel == 0) *reinterpret_cast<float2*>(at(split, row) + Dim) = {part.peak, part.sum};
  }

  // Merges a row's splits. Other blocks wrote them, so the loads bypass L1. `Batch` loads are in flight at once.
  template <int Batch>
  DEVICE_MEMBER Partial merged(int splits, int row, int channel) const {
    Partial total;
    for (int begin = 0; begin < splits; begin += Batch) {
      Partial parts[Batch];
#pragma unroll
      for (int i = 0; i < Batch; ++i) {
        if (begin + i >= splits) continue;
        const float2 totals = __ldcg(reinterpret_cast<const float2*>(at(begin + i, row) + Dim));
        parts[i] = {totals.x, totals.y, __ldcg(reinterpret_cast<const float4*>(at(begin + i, row) + channel))};
      }
      combine(total, parts);
    }
    return total;
  }
};

// Call from one thread, after a barrier that follows the stores. True for the last of a tile's splits to
// arrive, which may then read them all. The counter wraps to zero for the next launch.
DEVICE bool arrives_last(const AttentionParams& p, const Work& work) {
  uint32_t* counter = reinterpret_cast<uint32_t*>(p.plan) + work.counter_offset + work.kv_head;
  return count_arrival(counter, work.splits - 1) == static_cast<uint32_t>(work.splits - 1);
}
