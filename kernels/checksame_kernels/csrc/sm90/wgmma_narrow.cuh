// Warpgroup products with 8 to 32 columns, whose left operand may be transposed.
#pragma once
#include "sm90/wgmma.cuh"

// d = a b, plus d if Add. b is summed along its channels; so is a, unless AlongRows.
template <bool Add, bool AlongRows, class T = Element, int N>
DEVICE void multiply_narrow(Accumulator<N>& d, uint64_t a, uint64_t b) {
  static_assert(N == 8 || N == 16 || N == 32);
#ifdef __CUDACC__
#define NAMES_8 "%0, %1, %2, %3"
#define NAMES_16 NAMES_8 ", %4, %5, %6, %7"
#define NAMES_32 NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define VALUES_8 BLOCK(0)
#define VALUES_16 VALUES_8, BLOCK(1)
#define VALUES_32 VALUES_16, BLOCK(2), BLOCK(3)
  PRODUCT(8, "%4, %5, %6, 1, 1", ", %7, 0", "l"(a), "l"(b));
  PRODUCT(16, "%8, %9, %10, 1, 1", ", %11, 0", "l"(a), "l"(b));
  PRODUCT(32, "%16, %17, %18, 1, 1", ", %19, 0", "l"(a), "l"(b));
#else
  host::start_product<T>(d.values[0], nullptr, a, b, N, Add, false, AlongRows);
#endif
}
