// Combines the results of a block's warps, and stores them as output or as a split's partial result.
#pragma once
#include "common/partials.cuh"
#include "sm80/products.cuh"

// Lays the warps' results out by row, where any thread can combine them and store them densely.
DEVICE void share_results(const Work& work, SharedMemory& shared, const Output& output, const OnlineSoftmax& softmax) {
  const WarpPlace warp;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float sum = row_sum(softmax.sum[half]);
    if (warp.row + lane_row(half) >= work.rows) continue;
    float* row = shared.finish.rows[warp.part][warp.row + lane_row(half)];
    if (warp.channel + lane_column() == 0) *reinterpret_cast<float2*>(row + kVDim) = {softmax.peak[half], sum};
    store_channels(row + warp.channel, output, half);
  }
}

// Calls f(row, channel) for this thread's share of the tile, four channels at a time.
template <class F>
DEVICE void for_each_quad(const Work& work, F f) {
  for (int i = threadIdx.x; i < work.rows * (kVDim / 4); i += kThreads) f(i / (kVDim / 4), i % (kVDim / 4) * 4);
}

// Call from all threads. It overwrites the queries and keys in shared memory.
DEVICE void store_results(const AttentionParams& p, const Work& work, SharedMemory& shared, const Output& output,
                          const OnlineSoftmax& softmax) {
  __syncthreads();
  share_results(work, shared, output, softmax);
  __syncthreads();
  const PartialRows<kVDim> partials(p, work);
  for_each_quad(work, [&](int row, int channel) {
    Partial total, parts[kKeyWarps];
#pragma unroll
    for (int part = 0; part < kKeyWarps; ++part) {
      const float* floats = shared.finish.rows[part][row];
      parts[part] = {floats[kVDim], floats[kVDim + 1], *reinterpret_cast<const float4*>(floats + channel)};
    }
    combine(total, parts);
    if (work.splits == 1) store_output(p, work, row, channel, total);
    else partials.store(work.split, row, channel, total);
  });
}
