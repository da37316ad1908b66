// The products of sm90/wgmma.cuh in plain C++. A product reads shared memory only at its wait, so that an
// operand which is given up too early shows.
#pragma once
#include "host/hopper.h"

namespace host {

// A warp's 16 rows of a warpgroup's product.
struct Product {
  float* accumulators[32];
  float a[16][32];
  uint64_t a_descriptor, b_descriptor;  // no a_descriptor: `a` came from registers
  void (*compute)(Product&);  // for its element type
  int columns, group;
  bool add, along_rows, a_along_rows;
};

struct ProductQueue {
  std::vector<Product> products;
  int open_group;
};

inline ProductQueue product_queues[kWarps];
inline ProductQueue& product_queue() { return product_queues[running / 32]; }

template <class T>
float factor_value(uint32_t bits) {
  if constexpr (sizeof(typename T::Bits) == 1) return e4m3_to_float(bits);
  else return to_float<T>(bits);
}

// Element (i, k) of an operand, where k is summed over, as the PTX manual lays out a matrix descriptor.
template <class T>
float operand_element(uint64_t descriptor, bool along_rows, int i, int k) {
  const uint32_t start = (descriptor & 0x3fff) * 16;
  const uint32_t leading = (descriptor >> 16 & 0x3fff) * 16, stride = (descriptor >> 32 & 0x3fff) * 16;
  uint32_t address;
  if (descriptor >> 62 == 0) address = start + i / 8 * stride + i % 8 * 16 + k / 8 * leading + k % 8 * 2;
  else if (along_rows) address = swizzled(start + i / 64 * leading + i % 64 * 2 + k / 8 * stride + k % 8 * 128);
  else address = swizzled(start + i / 8 * stride + i % 8 * 128 + k * sizeof(typename T::Bits));
  return factor_value<T>(*reinterpret_cast<const typename T::Bits*>(shared_memory() + address));
}

typedef float Four __attribute__((vector_size(16)));
typedef int32_t FourInts __attribute__((vector_size(16)));

// Hopper's short e4m3 accumulator: each term, and the result, is cut off 13 bits below the largest's leading bit.
inline Four short_sum(Four d, const float* a, const Four* b) {
  Four terms[33], exact = terms[32] = d;
  FourInts exponent = {};
  for (int k = 0; k < 32; ++k) exact += terms[k] = a[k] * b[k];
  for (const Four& term : terms) {
    const FourInts own = reinterpret_cast<FourInts>(term) & 0x7f800000;
    exponent = own > exponent ? own : exponent;
  }
  const Four unit = reinterpret_cast<Four>(exponent | (exponent == 0 & 0x3f800000)) * 0x1p-13f, per_unit = 1.f / unit;
  FourInts sum = {};
  for (const Four& term : terms) sum += __builtin_convertvector(term * per_unit, FourInts);
  const Four cut = reinterpret_cast<Four>(reinterpret_cast<FourInts>(__builtin_convertvector(sum, Four) * unit) & ~0x3ff);
  return exact == exact ? cut : exact;
}

template <class T>
void compute(Product& product) {
  constexpr int kDepth = 32 / sizeof(typename T::Bits);
  for (int row = 0; product.a_descriptor && row < 16; ++row) {
    for (int k = 0; k < kDepth; ++k) product.a[row][k] = operand_element<T>(product.a_descriptor, product.a_along_rows, threadIdx.x / 32 % 4 * 16 + row, k);
  }
  for (int column = 0; column < product.columns; column += 4) {
    Four b[kDepth];
    for (int i = 0; i < 4 * kDepth; ++i) b[i / 4][i % 4] = operand_element<T>(product.b_descriptor, product.along_rows, column + i % 4, i / 4);
    for (int row = 0; row < 16; ++row) {
      const auto d = [&](int i) -> float& {
        return product.accumulators[row % 8 * 4 + (column + i) % 8 / 2][column / 8 * 4 + row / 8 * 2 + i % 2];
      };
      Four total = product.add ? Four{d(0), d(1), d(2), d(3)} : Four{};
      if constexpr (kDepth == 32) {
        total = short_sum(total, product.a[row], b);
      } else {
        Four sum = {};
#pragma GCC unroll 16
        for (int k = 0; k < 16; ++k) sum += product.a[row][k] * b[k];
        total += sum;
      }
      for (int i = 0; i < 4; ++i) d(i) = total[i];
    }
  }
}

template <class T>
void start_product(float* d, const uint32_t* a, uint64_t a_descriptor, uint64_t b, int columns, bool add, bool along_rows,
                   bool a_along_rows = false) {
  constexpr int kPacked = 4 / sizeof(typename T::Bits);  // elements in a register
  static Product next;
  const int lane = running % 32;
  next.accumulators[lane] = d;
  for (int i = 0; a && i < 4 * kPacked; ++i) {
    const int word = i / kPacked, place = i % kPacked;
    next.a[lane / 4 + word % 2 * 8][(word / 2 * 4 + lane % 4) * kPacked + place] = factor_value<T>(a[word] >> 32 / kPacked * place);
  }
  meet(Meeting::kProduct, [&] {
    next.a_descriptor = a_descriptor, next.b_descriptor = b, next.columns = columns, next.compute = compute<T>;
    next.add = add, next.along_rows = along_rows, next.a_along_rows = a_along_rows;
    next.group = product_queue().open_group;
    product_queue().products.push_back(next);
  });
}

}  // namespace host

template <int N>
void pin(Accumulator<N>&) {}

inline void begin_products() {}
inline void commit_products() { host::meet(host::Meeting::kProduct, [] { ++host::product_queue().open_group; }); }

template <int Pending>
void wait_products() {
  host::meet(host::Meeting::kProduct, [] {
    auto& [products, open_group] = host::product_queue();
    auto product = products.begin();
    for (; product != products.end() && product->group < open_group - Pending; ++product) product->compute(*product);
    products.erase(products.begin(), product);
  });
}

template <bool Add, bool AlongRows, class T = Element, int N>
void multiply(Accumulator<N>& d, uint64_t a, uint64_t b) {
  host::start_product<T>(d.values[0], nullptr, a, b, N, Add, AlongRows);
}

template <bool Add, bool AlongRows, class T = Element, int N>
void multiply(Accumulator<N>& d, const uint32_t (&a)[4], uint64_t b) {
  host::start_product<T>(d.values[0], a, 0, b, N, Add, AlongRows);
}

inline uint2 e4m3_to_halves(uint32_t bytes) {
  const auto pair = [](uint32_t two) { return pack<Half>(e4m3_to_float(two), e4m3_to_float(two >> 8)); };
  return {pair(bytes), pair(bytes >> 16)};
}

inline uint16_t floats_to_e4m3_pair(float low, float high) { return float_to_e4m3(low) | float_to_e4m3(high) << 8; }
