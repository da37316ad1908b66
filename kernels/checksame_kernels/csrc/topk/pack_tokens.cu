// Quantises new MLA tokens into their slots of a packed cache. A block takes one token, and a thread four channels.
#include "topk/formats.cuh"
#include "topk/params.h"

constexpr int kScaleLanes = kScaleChannels / 4;

// The smallest power of two that brings `largest` within e4m3's 448, and is at least 1e-4. Decoding is then exact.
DEVICE float scale_for(float largest) {
  const uint32_t bits = __float_as_uint(fmaxf(largest / 448.f, 1e-4f));
  return __uint_as_float((bits + 0x7fffff) & 0x7f800000);
}

extern "C" __global__ void __launch_bounds__(THREADS) pack_tokens(const __grid_constant__ PackParams p) {
  const int64_t token = blockIdx.x, entry = token * p.slot_stride;
  const int64_t slot = p.slot_bytes == 8 ? static_cast<const int64_t*>(p.slot_mapping)[entry]
                                         : static_cast<const int32_t*>(p.slot_mapping)[entry];
  if (slot < 0 || slot >= p.pool_slots) return;
  const int channel = 4 * threadIdx.x, page = slot / p.page_size, offset = slot % p.page_size;
  const auto quad = [&](const Rows& rows, int index) { return reinterpret_cast<const uint2*>(rows.data + token * rows.token_stride)[index]; };
  char* row = slot_address(p.rows, page, offset, 0);
  if (threadIdx.x < 16) reinterpret_cast<uint2*>(row + kRopeOffset)[threadIdx.x] = quad(p.k_pe, threadIdx.x);

  const uint2 x = channel < kCodes ? quad(p.ckv, threadIdx.x) : uint2{};
  const auto size = [](uint32_t pair) { return fmaxf(fabsf(to_float<Element>(pair)), fabsf(to_float<Element>(pair >> 16))); };
  float largest = fmaxf(size(x.x), size(x.y));
#pragma unroll
  for (int bit = 1; bit < kScaleLanes; bit *= 2) largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, bit));
  const float scale = scale_for(largest);
  if (channel < kCodes) reinterpret_cast<uint32_t*>(row)[threadIdx.x] = narrow_to_e4m3(x.x, x.y, [&](float value) { return value / scale; });

  if (threadIdx.x % kScaleLanes) return;
  const int group = threadIdx.x / kScaleLanes;
  if constexpr (kScalesApart) slot_address(p.scales, page, offset, 0)[group] = channel < kCodes ? __float_as_uint(scale) >> 23 : 0;
  else reinterpret_cast<float*>(row + kCodes)[group] = scale;
}
