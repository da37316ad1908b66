// Stores a warp's accumulators straight from registers, as output or as a split's partial result.
#pragma once
#include "common/partials.cuh"
#include "sm90/ptx.cuh"

// One step of a transposition between lanes that differ in `bit`: the lower lane ends with both lanes' `low`,
// the upper with both `high`.
DEVICE void trade(uint32_t& low, uint32_t& high, int lane, int bit) {
  const bool upper = lane & bit;
  const uint32_t received = __shfl_xor_sync(~0u, upper ? low : high, bit);
  low = upper ? received : low;
  high = upper ? high : received;
}

// Stores the output. A row's four lanes first shuffle until each has 8 adjacent channels, for 16-byte stores.
template <bool Fp8, int Channels>
DEVICE void store_rounded(const AttentionParams& p, const Accumulator<Channels>& output, const float (&factors)[2],
                          char* const (&rows)[2], const bool (&live)[2]) {
  const int lane = thread_index();
#pragma unroll
  for (int block = 0; block < Channels / 8; block += 4) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* pair = &output.values[block + i][2 * half];
        pairs[i] = pack<Element>(pair[0] * factors[half], pair[1] * factors[half]);
      }
      trade(pairs[0], pairs[1], lane, 1), trade(pairs[2], pairs[3], lane, 1);
      trade(pairs[0], pairs[2], lane, 2), trade(pairs[1], pairs[3], lane, 2);
      char* target = rows[half] + (lane % 4 + block) * (Fp8 ? 8 : 16);
      if constexpr (Fp8) store_if(live[half], target, fp8_output(p, pairs[0], pairs[1]), fp8_output(p, pairs[2], pairs[3]));
      else store_if(live[half], target, {pairs[0], pairs[1], pairs[2], pairs[3]});
    }
  }
}

template <int Channels>
DEVICE void store_unrounded(const Accumulator<Channels>& output, float* const (&rows)[2], const bool (&live)[2]) {
  const int lane = thread_index();
#pragma unroll
  for (int block = 0; block < Channels / 8; block += 2) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto bits = [&](int b, int i) { return __float_as_uint(output.values[block + b][2 * half + i]); };
      uint4 quad = {bits(0, 0), bits(0, 1), bits(1, 0), bits(1, 1)};
      trade(quad.x, quad.z, lane, 1), trade(quad.y, quad.w, lane, 1);
      store_if(live[half], rows[half] + (lane % 2 * 8 + lane / 2 % 2 * 4) + block * 8, quad);
    }
  }
}

// In the next two functions, the warp holds the tile's rows from `first_row`, of which those below `end_row` are live.

// Stores the LSE, or a split's row maximum and sum. Sets the `factors` that normalise the lane's two rows.
template <int Dim>
DEVICE void store_totals(const AttentionParams& p, const Work& work, const OnlineSoftmax& softmax, int first_row,
                         int end_row, float (&factors)[2]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + lane_row(half);
    Partial total = {softmax.peak[half], row_sum(softmax.sum[half]), {1.f}};  // the 1 becomes what a sink leaves
    factors[half] = 0.f;
    if (row >= end_row) continue;
    if (work.splits > 1) {
      float* totals = PartialRows<Dim>(p, work).at(work.split, row) + Dim;
      *reinterpret_cast<float2*>(totals + lane_column()) = {total.peak, total.sum};  // a whole sector, so L2 need not read it
      continue;
    }
    const RowPlace place(p, work, row);
    add_sink(p, place, total);
    if (lane_column() == 0) *reinterpret_cast<float*>(place.in(p.lse)) = natural_lse(total.peak, total.sum);
    factors[half] = total.weighted.x * normaliser(p, total.sum);
  }
}

// Stores the channels from `channel` on.
template <int Dim, bool Fp8 = false, int Channels>
DEVICE void store_values(const AttentionParams& p, const Work& work, const Accumulator<Channels>& output,
                         const float (&factors)[2], int first_row, int end_row, int channel) {
  if (uniform(first_row >= end_row)) return;
  const int rows[2] = {first_row + lane_row(0), first_row + lane_row(1)};
  const bool live[2] = {rows[0] < end_row, rows[1] < end_row};
  if (uniform(work.splits) > 1) {
    float* partial = PartialRows<Dim>(p, work).at(work.split, rows[0]) + channel;
    store_unrounded(output, {partial, partial + 8 * PartialRows<Dim>::kRowFloats}, live);
  } else {
    const auto start = [&](int row) { return RowPlace(p, work, row).in(p.out) + (Fp8 ? 1 : 2) * channel; };
    store_rounded<Fp8>(p, output, factors, {start(rows[0]), start(rows[1])}, live);
  }
}
