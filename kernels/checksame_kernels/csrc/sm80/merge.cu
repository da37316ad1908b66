// Merges attention outputs over disjoint sets of keys, by their base-e LSE.
// A thread takes WIDTH channels of one row, and has BATCH parts of them in flight.
#include "common/packed.cuh"
#include "common/softmax.cuh"

using Piece = Packed<WIDTH>;

extern "C" __global__ void __launch_bounds__(THREADS) merge(const __grid_constant__ MergeParams p) {
  await_previous_kernel();
  const int row_pieces = max(p.dim / WIDTH, 1);  // a row without channels still has an LSE
  const int64_t index = int64_t{blockIdx.x} * THREADS + threadIdx.x;
  const int64_t row = index < 1 << 30 ? static_cast<int>(index) / row_pieces : index / row_pieces;  // 32 bits are quicker
  if (row >= p.rows) return;
  const Piece* outs = reinterpret_cast<const Piece*>(p.outs) + index;

  float peak = minus_infinity(), sum = 0.f, mean[WIDTH] = {};
  for (int begin = 0; begin < p.parts; begin += BATCH) {
    float lses[BATCH], weights[BATCH];
    Piece pieces[BATCH] = {};
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const int64_t rows_before = int64_t{begin + i} * p.rows;
      lses[i] = begin + i < p.parts ? p.lses[rows_before + row] : minus_infinity();
      if (begin + i < p.parts && p.dim) pieces[i] = outs[rows_before * row_pieces];
    }
    const float old_peak = peak;
#pragma unroll
    for (const float lse : lses) peak = fmaxf(peak, lse);
    const float base = exponent_base(peak), kept = sum * fast_exp2((old_peak - base) * kLog2E);
    sum = kept;
#pragma unroll
    for (int i = 0; i < BATCH; ++i) sum += weights[i] = fast_exp2((lses[i] - base) * kLog2E);
    const float share = sum == 0.f ? 0.f : 1.f / sum;
#pragma unroll
    for (float& x : mean) x *= kept * share;
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      if (lses[i] == minus_infinity()) continue;  // a part without keys may hold anything
#pragma unroll
      for (int channel = 0; channel < WIDTH; ++channel) mean[channel] += weights[i] * share * pieces[i][channel];
    }
  }
  if (index == row * row_pieces) p.lse[row] = peak + logf(sum);
  Piece merged;
  merged.round_from(mean);
  if (p.dim) reinterpret_cast<Piece*>(p.out)[index] = merged;
}
