// Writes new tokens into their slots of a paged cache. A block copies one token.
#include "common/numeric.cuh"

// Four values over `scale`, as e4m3. A true division, to round as a framework's would.
DEVICE uint32_t quantise(uint32_t low, uint32_t high, float scale) {
  return narrow_to_e4m3(low, high, [&](float x) { return x / scale; });
}

DEVICE void copy_token(const AppendParams& p, const Rows& rows, const Pool& pool, int dim, float scale) {
  const int64_t token = blockIdx.x, page = p.places[2 * token];
  const int slot = p.places[2 * token + 1], chunks = dim / 8;
  for (int i = threadIdx.x; i < p.heads * chunks; i += THREADS) {
    const int head = i / chunks, chunk = i % chunks;
    const uint4 x = reinterpret_cast<const uint4*>(rows.data + token * rows.token_stride + head * rows.head_stride)[chunk];
    char* target = slot_address(pool, page, slot, head);
    if (p.fp8_cache) reinterpret_cast<uint2*>(target)[chunk] = {quantise(x.x, x.y, scale), quantise(x.z, x.w, scale)};
    else reinterpret_cast<uint4*>(target)[chunk] = x;
  }
}

extern "C" __global__ void append(const __grid_constant__ AppendParams p) {
  copy_token(p, p.k, p.k_pool, p.k_dim, p.k_scale);
  copy_token(p, p.v, p.v_pool, p.v_dim, p.v_scale);
}
