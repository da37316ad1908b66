// Merges attention outputs over disjoint sets of keys, by their base-e LSE. A block takes one row.
#include "common/softmax.cuh"

extern "C" __global__ void merge(const __grid_constant__ MergeParams p) {
  const auto row_of = [&](int part) { return int64_t{part} * p.rows + blockIdx.x; };
  float peak = minus_infinity(), sum = 0.f;
  for (int part = 0; part < p.parts; ++part) peak = fmaxf(peak, p.lses[row_of(part)]);
  const float base = exponent_base(peak);
  for (int part = 0; part < p.parts; ++part) sum += expf(p.lses[row_of(part)] - base);
  if (threadIdx.x == 0) p.lse[blockIdx.x] = base + logf(sum);

  const auto* outs = reinterpret_cast<const Element::Bits*>(p.outs);
  for (int channel = threadIdx.x; channel < p.dim; channel += THREADS) {
    float total = 0.f;
    for (int part = 0; part < p.parts; ++part) {
      const float lse = p.lses[row_of(part)];
      // A part without keys may hold anything.
      if (lse != minus_infinity()) total += expf(lse - base) / sum * to_float<Element>(outs[row_of(part) * p.dim + channel]);
    }
    reinterpret_cast<Element::Bits*>(p.out)[row_of(0) * p.dim + channel] = from_float<Element>(total);
  }
}
