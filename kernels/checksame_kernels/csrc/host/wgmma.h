// The products of sm90/wgmma.cuh in plain C++. A product reads shared memory only at its wait, so that an
// operand which is given up too early shows.
#pragma once
#include "host/hopper.h"

namespace host {

// A warp's 16 rows of a warpgroup's product.
struct Product {
  float* accumulators[32];
  float a[16][16];
  uint64_t a_descriptor, b_descriptor;  // no a_descriptor: `a` came from registers
  int columns, group;
  bool add, along_rows, a_along_rows;
};

struct ProductQueue {
  std::vector<Product> products;
  int open_group;
};

inline ProductQueue product_queues[kWarps];
inline ProductQueue& product_queue() { return product_queues[running / 32]; }

// Element (i, k) of an operand, where k is summed over, as the PTX manual lays out a matrix descriptor.
inline float operand_element(uint64_t descriptor, bool along_rows, int i, int k) {
  const uint32_t start = (descriptor & 0x3fff) * 16;
  const uint32_t leading = (descriptor >> 16 & 0x3fff) * 16, stride = (descriptor >> 32 & 0x3fff) * 16;
  uint32_t address;
  if (descriptor >> 62 == 0) address = start + i / 8 * stride + i % 8 * 16 + k / 8 * leading + k % 8 * 2;
  else if (along_rows) address = swizzled(start + i / 64 * leading + i % 64 * 2 + k / 8 * stride + k % 8 * 128);
  else address = swizzled(start + i / 8 * stride + i % 8 * 128 + k * 2);
  return to_float<Element>(*reinterpret_cast<const uint16_t*>(shared_memory() + address));
}

inline void compute(Product& product) {
  typedef float Four __attribute__((vector_size(16)));
  for (int i = 0; product.a_descriptor && i < 256; ++i) {
    product.a[i / 16][i % 16] = operand_element(product.a_descriptor, product.a_along_rows, threadIdx.x / 32 % 4 * 16 + i / 16, i % 16);
  }
  for (int column = 0; column < product.columns; column += 4) {
    Four b[16];
    for (int i = 0; i < 64; ++i) b[i / 4][i % 4] = operand_element(product.b_descriptor, product.along_rows, column + i % 4, i / 4);
    for (int row = 0; row < 16; ++row) {
      Four sum = {};
#pragma GCC unroll 16
      for (int k = 0; k < 16; ++k) sum += product.a[row][k] * b[k];
      for (int i = 0; i < 4; ++i) {
        float& d = product.accumulators[row % 8 * 4 + (column + i) % 8 / 2][column / 8 * 4 + row / 8 * 2 + i % 2];
        d = product.add ? d + sum[i] : sum[i];
      }
    }
  }
}

inline void start_product(float* d, const uint32_t* a, uint64_t a_descriptor, uint64_t b, int columns, bool add,
                          bool along_rows, bool a_along_rows = false) {
  static Product next;
  const int lane = running % 32;
  next.accumulators[lane] = d;
  for (int i = 0; a && i < 8; ++i) {
    next.a[lane / 4 + i / 2 % 2 * 8][i / 4 * 8 + lane % 4 * 2 + i % 2] = to_float<Element>(a[i / 2] >> 16 * (i % 2));
  }
  meet(Meeting::kProduct, [&] {
    next.a_descriptor = a_descriptor, next.b_descriptor = b, next.columns = columns;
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
    for (; product != products.end() && product->group < open_group - Pending; ++product) host::compute(*product);
    products.erase(products.begin(), product);
  });
}

template <bool Add, bool AlongRows, int N>
void multiply(Accumulator<N>& d, uint64_t a, uint64_t b) {
  host::start_product(d.values[0], nullptr, a, b, N, Add, AlongRows);
}

template <bool Add, bool AlongRows, int N>
void multiply(Accumulator<N>& d, const uint32_t (&a)[4], uint64_t b) {
  host::start_product(d.values[0], a, 0, b, N, Add, AlongRows);
}
