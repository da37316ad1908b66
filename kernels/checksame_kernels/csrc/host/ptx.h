// The functions of sm80/ptx.cuh in plain C++.
#pragma once
#include "host/cuda.h"

template <class T>
T& dynamic_shared() { return *reinterpret_cast<T*>(host::shared_memory()); }

inline unsigned thread_index() { return threadIdx.x; }

inline uint32_t load_if(bool condition, const int32_t* constant, uint32_t word = 0) { return condition ? *constant : word; }

// The target turns to NaN at once and the data lands only at the wait, so a missing wait or barrier shows.
template <int Bytes>
void copy_exactly(void* shared, const void* source, bool live, bool condition = true) {
  if (!condition) return;
  host::check_shared(shared, Bytes);
  if (live && reinterpret_cast<uintptr_t>(source) % Bytes != 0) host::fail("an asynchronous copy is misaligned");
  memset(shared, 0xff, Bytes);
  host::self().copies.push_back({shared, live ? source : nullptr, host::self().open_group, Bytes});
}

inline void copy_async(void* shared, const void* source, bool live) { copy_exactly<16>(shared, source, live); }

inline void commit_copies() { ++host::self().open_group; }

template <int Pending>
void wait_copies() {
  auto& copies = host::self().copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group < host::self().open_group - Pending; ++copy) copy->land();
  copies.erase(copies.begin(), copy);
}

namespace host {

using MatrixRows = uint16_t[32][8];

inline const MatrixRows& gather_rows(const void* row) {
  check_shared(row);
  return exchange<MatrixRows>(Meeting::kMatrices, [&](auto& rows, int lane) { memcpy(rows[lane], row, 16); });
}

// Both round to nearest even.
inline uint16_t round_to_half(float x) {
  const uint16_t sign = __float_as_uint(x) >> 16 & 0x8000;
  const float size = fabsf(x);
  if (x != x) return 0x7fff;
  if (size >= 65520.f) return sign | 0x7c00;
  if (size < 0x1p-14f) return sign | static_cast<uint16_t>(rintf(size * 0x1p24f));
  const uint32_t bits = __float_as_uint(size);
  return sign | (((bits + 0xfff + (bits >> 13 & 1)) >> 13) - ((127 - 15) << 10));
}

inline uint16_t round_to_bfloat16(float x) {
  const uint32_t bits = __float_as_uint(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline const std::vector<float> half_values = [] {
  std::vector<float> values(1 << 16);
  for (int bits = 0; bits < 1 << 15; ++bits) {
    const int exponent = bits >> 10, fraction = bits & 0x3ff;
    if (exponent == 31) values[bits] = fraction ? NAN : INFINITY;
    else values[bits] = exponent ? ldexpf(1024 + fraction, exponent - 25) : ldexpf(fraction, -24);
    values[bits | 0x8000] = -values[bits];
  }
  return values;
}();

}  // namespace host

inline void load_matrices(uint32_t (&m)[4], const void* row) {
  const auto& rows = host::gather_rows(row);
  const int lane = threadIdx.x % 32;
  for (int i = 0; i < 4; ++i) memcpy(&m[i], &rows[8 * i + lane / 4][lane % 4 * 2], 4);
}

inline void load_matrices_transposed(uint32_t (&m)[4], const void* row) {
  const auto& rows = host::gather_rows(row);
  const int top = threadIdx.x % 4 * 2, column = threadIdx.x % 32 / 4;
  for (int i = 0; i < 4; ++i) m[i] = rows[8 * i + top][column] | uint32_t{rows[8 * i + top + 1][column]} << 16;
}

template <class T>
uint32_t pack(float low, float high) {
  const auto round = kIsHalf<T> ? host::round_to_half : host::round_to_bfloat16;
  return round(low) | uint32_t{round(high)} << 16;
}

template <class T>
float to_float(typename T::Bits bits) {
  if constexpr (kIsHalf<T>) return host::half_values[bits];
  else return __uint_as_float(uint32_t{bits} << (32 - 8 * sizeof(bits)));
}

template <class T>
__attribute__((noinline)) void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  typedef float Four __attribute__((vector_size(16)));
  struct Factors {
    float a[16][16];
    Four b[4][16];  // for each pair of columns and each k: that pair, twice
  };
  const int row = threadIdx.x % 32 / 4, pair = threadIdx.x % 4;
  const Factors& f = host::exchange<Factors>(host::Meeting::kProduct, [&](Factors& factors, int) {
    for (int j = 0; j < 2; ++j) {
      for (int i = 0; i < 4; ++i) factors.a[row + i % 2 * 8][i / 2 * 8 + 2 * pair + j] = to_float<T>(a[i] >> 16 * j);
      for (int i = 0; i < 2; ++i) {
        Four& b = factors.b[row / 2][8 * i + 2 * pair + j];
        b[row % 2] = b[row % 2 + 2] = to_float<T>((i ? b1 : b0) >> 16 * j);
      }
    }
  });
  Four sums[2] = {};
#pragma GCC unroll 16
  for (int k = 0; k < 16; ++k) sums[k % 2] += Four{f.a[row][k], f.a[row][k], f.a[row + 8][k], f.a[row + 8][k]} * f.b[pair][k];
  for (int i = 0; i < 4; ++i) c[i] += sums[0][i] + sums[1][i];
}

inline float fast_exp2(float x) { return x < -126.f ? 0.f : exp2f(x); }
inline float fast_tanh(float x) { return tanhf(x); }
inline float fast_sin(float x) { return sinf(x); }
inline float fast_cos(float x) { return cosf(x); }

inline uint32_t count_arrival(uint32_t* counter, uint32_t last) { return atomicInc(counter, last); }

inline void await_previous_kernel() {}
