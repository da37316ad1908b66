// Rotates q and k in place. A block takes one token: lanes divide the pairs, and warps the heads.
#include "common/rotation.cuh"

DEVICE void rotate_heads(const Rows& rows, int heads, const RotaryPair& pair, const Angle& angle) {
  for (int head = threadIdx.x / 32; head < heads; head += THREADS / 32) {
    auto* channels = reinterpret_cast<Element::Bits*>(rows.data + blockIdx.x * rows.token_stride + head * rows.head_stride);
    angle.rotate(channels[pair.first], channels[pair.second]);
  }
}

extern "C" __global__ void rope(const __grid_constant__ RopeParams p) {
  for (int index = threadIdx.x % 32; index < p.rotation.pairs; index += 32) {
    const RotaryPair pair(p.rotation, index);
    const Angle angle(pair, p.positions[blockIdx.x]);
    rotate_heads(p.q, p.q_heads, pair, angle);
    rotate_heads(p.k, p.k_heads, pair, angle);
  }
}
