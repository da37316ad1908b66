// Number formats and small arithmetic. Elements travel as raw bits, so no CUDA header is needed.
#pragma once
#include "common/params.h"
#include "sm80/ptx.cuh"

using Element = ELEMENT;  // Half, BFloat16 or Float, from the build
#ifndef OUTPUT
#define OUTPUT ELEMENT
#endif
using OutElement = OUTPUT;  // of attention's output. It differs where fp8 inputs are widened to Half for a bf16 result.

constexpr float kLog2E = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;
constexpr float kPi = 3.141592653589793f;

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

// Exact: every e4m3 value is an fp16 and a bf16 value.
DEVICE uint2 widen_e4m3(uint32_t bytes) {
#if __CUDA_ARCH__ >= 890
  const uint2 halves = e4m3_to_halves(bytes);
  const auto top_bits = [](uint32_t pair) {
    return __byte_perm(__float_as_uint(to_float<Half>(pair)), __float_as_uint(to_float<Half>(pair >> 16)), 0x7632);
  };
  return kIsHalf<Element> ? halves : uint2{top_bits(halves.x), top_bits(halves.y)};
#else
  const auto pair = [](uint32_t two) { return pack<Element>(e4m3_to_float(two), e4m3_to_float(two >> 8)); };
  return {pair(bytes), pair(bytes >> 16)};
#endif
}

DEVICE uint4 widen_e4m3(uint2 bytes) {
  const uint2 low = widen_e4m3(bytes.x), high = widen_e4m3(bytes.y);
  return {low.x, low.y, high.x, high.y};
}

// Eight values times `scale`, each rounded once.
DEVICE uint4 widen_e4m3(uint2 bytes, float scale) {
#if __CUDA_ARCH__ >= 890
  const uint2 low = e4m3_to_halves(bytes.x), high = e4m3_to_halves(bytes.y);
  const auto pair = [&](uint32_t two) { return pack<Element>(to_float<Half>(two) * scale, to_float<Half>(two >> 16) * scale); };
  return {pair(low.x), pair(low.y), pair(high.x), pair(high.y)};
#else
  const auto pair = [&](uint32_t two) { return pack<Element>(e4m3_to_float(two) * scale, e4m3_to_float(two >> 8) * scale); };
  return {pair(bytes.x), pair(bytes.x >> 16), pair(bytes.y), pair(bytes.y >> 16)};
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

// The same for four elements, each after `scaled`.
template <class T = Element, class F>
DEVICE uint32_t narrow_to_e4m3(uint32_t low, uint32_t high, F scaled) {
  const auto pair = [&](uint32_t bits) -> uint32_t {
    const float first = scaled(to_float<T>(bits & 0xffff)), second = scaled(to_float<T>(bits >> 16));
#if __CUDA_ARCH__ >= 890
    return floats_to_e4m3_pair(first, second);
#else
    return float_to_e4m3(first) | float_to_e4m3(second) << 8;
#endif
  };
  return pair(low) | pair(high) << 16;
}

// Integer arithmetic, since `data` is no pointer where pages are addresses.
DEVICE char* slot_address(const Pool& pool, int64_t page, int slot, int head) {
  const int64_t offset = page * pool.page_stride + slot * pool.slot_stride + head * pool.head_stride;
  return reinterpret_cast<char*>(reinterpret_cast<int64_t>(pool.data) + offset);
}
