// Writes new tokens into their slots of a paged cache. A block copies one token.
#include "common/numeric.cuh"

// Four values over `scale`, as e4m3. A true division, to round as a framework's would.
DEVICE uint32_t quantise(uint32_t low, uint32_t high, float scale) {
  return narrow_to_e4m3(low, high, [&](float x) { return x / scale; });
}

struct Place {
  int64_t page;  // negative for a token that is skipped
  int slot;
};

DEVICE Place place_of(const AppendParams& p, int64_t token) {
  const auto* wide = static_cast<const int64_t*>(p.places);
  if (!p.slot_bytes) return {wide[2 * token], static_cast<int>(wide[2 * token + 1])};
  const int64_t entry = token * p.slot_stride;
  const int64_t slot = p.slot_bytes == 8 ? wide[entry] : static_cast<const int32_t*>(p.places)[entry];
  if (slot < 0 || slot >= p.pool_slots) return {-1, 0};
  return {slot / p.page_size, static_cast<int>(slot % p.page_size)};
}

DEVICE void copy_token(const AppendParams& p, const Place& place, const Rows& rows, const Pool& pool, int dim, float scale) {
  const int64_t token = blockIdx.x;
  const int chunks = dim / 8;
  for (int i = threadIdx.x; i < p.heads * chunks; i += THREADS) {
    const int head = i / chunks, chunk = i % chunks;
    const uint4 x = reinterpret_cast<const uint4*>(rows.data + token * rows.token_stride + head * rows.head_stride)[chunk];
    char* target = slot_address(pool, place.page, place.slot, head);
    if (p.fp8_cache) reinterpret_cast<uint2*>(target)[chunk] = {quantise(x.x, x.y, scale), quantise(x.z, x.w, scale)};
    else reinterpret_cast<uint4*>(target)[chunk] = x;
  }
}

extern "C" __global__ void append(const __grid_constant__ AppendParams p) {
  await_previous_kernel();
  const Place place = place_of(p, blockIdx.x);
  if (place.page < 0) return;
  copy_token(p, place, p.k, p.k_pool, p.k_dim, p.k_scale);
  copy_token(p, place, p.v, p.v_pool, p.v_dim, p.v_scale);
}
