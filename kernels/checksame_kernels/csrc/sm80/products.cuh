// A warp's two products of a step: queries by keys, and weights by values.
#pragma once
#include "common/softmax.cuh"
#include "sm80/tiles.cuh"

using Scores = Accumulator<kWarpKeys>;
using Output = Accumulator<kWarpChannels>;

DEVICE void multiply_keys(Scores& scores, Tile<kRows, kQkDim>& q, Tile<kKeys, kQkDim>& k, const WarpPlace& warp) {
  const int lane = threadIdx.x % 32;
  scores.clear();
#pragma unroll
  for (int chunk = 0; chunk < kQkDim / 8; chunk += 2) {
    uint32_t a[4], b[4];
    load_matrices(a, q.chunk(warp.row + lane % 16, chunk + lane / 16));
#pragma unroll
    for (int block = 0; block < Scores::kBlocks; block += 2) {
      load_matrices(b, k.chunk(warp.key + 8 * block + lane / 16 * 8 + lane % 8, chunk + lane / 8 % 2));
      mma<Element>(scores.values[block], a, b[0], b[1]);
      mma<Element>(scores.values[block + 1], a, b[2], b[3]);
    }
  }
}

template <int Width>
DEVICE void multiply_values(Output& output, const Scores& weights, Tile<kKeys, Width>& v, const WarpPlace& warp) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int step = 0; step < kWarpKeys / 16; ++step) {
    uint32_t a[4], b[4];
    weights.to_operand(step, a);
#pragma unroll
    for (int block = 0; block < Output::kBlocks; block += 2) {
      load_matrices_transposed(b, v.chunk(warp.key + 16 * step + lane % 16, warp.channel / 8 + block + lane / 16));
      mma<Element>(output.values[block], a, b[0], b[1]);
      mma<Element>(output.values[block + 1], a, b[2], b[3]);
    }
  }
}

// fp8, widened in registers. A lane gets four neighbouring channels of a key, where the product expects two and two;
// the order of channels does not matter as long as the queries share it.
template <int Width>
DEVICE void multiply_keys(Scores& scores, Tile<kRows, Width>& q, Fp8Tile<kKeys, Width>& k, const WarpPlace& warp) {
  const int lane = threadIdx.x % 32;
  scores.clear();
#pragma unroll
  for (int chunk = 0; chunk < Width / 16; chunk += 4) {
    uint32_t bytes[Scores::kBlocks][4];
#pragma unroll
    for (int block = 0; block < Scores::kBlocks; ++block) {
      load_matrices(bytes[block], k.chunk(warp.key + 8 * block + lane % 8, chunk + lane / 8));
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto quad = [&](int row) { return reinterpret_cast<uint2&>(q.at(row, 16 * (chunk + i) + lane % 4 * 4)); };
      const uint2 upper = quad(warp.row + lane / 4), lower = quad(warp.row + lane / 4 + 8);
#pragma unroll
      for (int block = 0; block < Scores::kBlocks; ++block) {
        const uint2 b = widen_e4m3(bytes[block][i]);
        mma<Element>(scores.values[block], {upper.x, lower.x, upper.y, lower.y}, b.x, b.y);
      }
    }
  }
}

// A transposed load gives a lane two keys by two channels. So of 16 channels, one block of the output gets the even
// ones and the next block the odd ones.
template <int Width>
DEVICE void multiply_values(Output& output, const Scores& weights, Fp8Tile<kKeys, Width>& v, const WarpPlace& warp) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int step = 0; step < kWarpKeys / 16; ++step) {
    uint32_t a[4], b[4];
    weights.to_operand(step, a);
#pragma unroll
    for (int block = 0; block < Output::kBlocks; block += 4) {
      load_matrices_transposed(b, v.chunk(warp.key + 16 * step + lane % 16, warp.channel / 16 + block / 2 + lane / 16));
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        const uint2 early = widen_e4m3(__byte_perm(b[i], 0, 0x3120)), late = widen_e4m3(__byte_perm(b[i + 1], 0, 0x3120));
        mma<Element>(output.values[block + i], a, early.x, late.x);
        mma<Element>(output.values[block + i + 1], a, early.y, late.y);
      }
    }
  }
}

// Stores one of the lane's two rows in the order of its channels. `row` is the warp's first channel.
DEVICE void store_channels(float* row, const Output& output, int half) {
#pragma unroll
  for (int block = 0; block < Output::kBlocks; block += 2) {
    const float *first = &output.values[block][2 * half], *second = &output.values[block + 1][2 * half];
    if constexpr (kWidensInRegisters) {
      *reinterpret_cast<float4*>(row + 8 * block + 2 * lane_column()) = {first[0], second[0], first[1], second[1]};
    } else {
      *reinterpret_cast<float2*>(row + 8 * block + lane_column()) = {first[0], first[1]};
      *reinterpret_cast<float2*>(row + 8 * block + 8 + lane_column()) = {second[0], second[1]};
    }
  }
}
