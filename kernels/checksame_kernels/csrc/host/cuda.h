// CUDA's keywords, vector types and built-in functions, as far as the kernels use them.
#pragma once
#include <math.h>

#include "host/block.h"

#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define DEVICE static inline
#define DEVICE_MEMBER inline

using host::blockIdx;
using host::gridDim;
using host::threadIdx;

struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };
struct alignas(8) uint2 { uint32_t x, y; };
struct alignas(16) uint4 { uint32_t x, y, z, w; };

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline uint32_t __umulhi(uint32_t a, uint32_t b) { return uint64_t{a} * b >> 32; }
inline int __popc(uint32_t bits) { return __builtin_popcount(bits); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t __float_as_uint(float x) { return __builtin_bit_cast(uint32_t, x); }
template <class T> T __ldg(const T* pointer) { return *pointer; }
template <class T> T __ldcg(const T* pointer) { return *pointer; }

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t choices) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= ((uint64_t{high} << 32 | low) >> 8 * (choices >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

inline void sincospif(float x, float* sine, float* cosine) {
  *sine = sin(M_PI * x);
  *cosine = cos(M_PI * x);
}

// Blocks run one after another, so nothing else needs to be atomic.
inline uint32_t atomicInc(uint32_t* counter, uint32_t last) {
  const uint32_t old = *counter;
  *counter = old >= last ? 0 : old + 1;
  return old;
}

inline void __syncthreads() { host::pass_barrier(host::named_barriers[0], THREADS, true); }
inline void __syncwarp() { host::meet(host::Meeting::kWait, [] {}); }

template <class T>
const T* values_of_lanes(T x) {
  return host::exchange<T[32]>(host::Meeting::kShuffle, [&](auto& all, int lane) { all[lane] = x; });
}

template <class T>
T __shfl_sync(unsigned, T x, int lane, int width = 32) { return values_of_lanes(x)[threadIdx.x % 32 / width * width + lane]; }

template <class T>
T __shfl_xor_sync(unsigned, T x, int mask) { return values_of_lanes(x)[threadIdx.x % 32 ^ mask]; }

inline uint32_t __ballot_sync(unsigned, bool vote) {
  const bool* votes = values_of_lanes(vote);
  uint32_t bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= uint32_t{votes[lane]} << lane;
  return bits;
}

inline bool __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote); }
