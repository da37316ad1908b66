// Number formats and small arithmetic. Elements travel as raw bits, so no CUDA header is needed.
#pragma once
#include "common/params.h"
#include "sm80/ptx.cuh"

using Element = ELEMENT;  // Half, BFloat16 or Float, from the build

constexpr float kLog2E = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;

DEVICE float minus_infinity() { return __uint_as_float(0xff800000u); }

DEVICE int ceil_div(int a, int b) { return (a + b - 1) / b; }

// Exact for 0 <= n < 2^31.
DEVICE int quotient(int n, const Divisor& by) { return (__umulhi(n, by.multiplier) + n) >> by.shift; }

template <class T>
DEVICE typename T::Bits from_float(float x) {
  if constexpr (sizeof(typename T::Bits) == 4) return __float_as_uint(x);
  else return static_cast<uint16_t>(pack<T>(x, 0.f));
}

// e4m3 has a bias of 7, no infinities, and one NaN of each sign.
DEVICE float e4m3_to_float(uint32_t bits) {
  if ((bits & 0x7f) == 0x7f) return __uint_as_float(0x7fc00000u);
  return to_float<Half>((bits & 0x80) << 8 | (bits & 0x7f) << 7) * 256.f;
}

// The two e4m3 numbers in the low half of `bytes`. Exact: every e4m3 value is an fp16 and a bf16 value.
DEVICE uint32_t widen_e4m3_pair(uint32_t bytes) {
#if __CUDA_ARCH__ >= 890
  const uint32_t halves = e4m3_pair_to_halves(bytes);
  if constexpr (kIsHalf<Element>) return halves;
  else return __byte_perm(__float_as_uint(to_float<Half>(halves)), __float_as_uint(to_float<Half>(halves >> 16)), 0x7632);
#else
  return pack<Element>(e4m3_to_float(bytes), e4m3_to_float(bytes >> 8));
#endif
}

// Rounds to nearest even, and saturates at 448.
DEVICE uint32_t float_to_e4m3(float x) {
  if (x != x) return 0x7f;
  const uint32_t sign = __float_as_uint(x) >> 24 & 0x80;
  const float size = fminf(fabsf(x), 448.f);
  if (size < 0.015625f) return sign | static_cast<uint32_t>(rintf(size * 512.f));  // subnormal: steps of 2^-9
  const uint32_t bits = __float_as_uint(size);
  return sign | (((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3));
}

// Integer arithmetic, since `data` is no pointer where pages are addresses.
DEVICE char* slot_address(const Pool& pool, int64_t page, int slot, int head) {
  const int64_t offset = page * pool.page_stride + slot * pool.slot_stride + head * pool.head_stride;
  return reinterpret_cast<char*>(reinterpret_cast<int64_t>(pool.data) + offset);
}
