// wgmma: a warpgroup's product of 64 rows by N columns, 32 bytes deep, and its operands' layout in shared memory.
#pragma once
#include "common/softmax.cuh"
#include "common/tile.cuh"
#include "sm90/ptx.cuh"

struct E4M3 { using Bits = uint8_t; };

// A matrix as panels of 64 16-bit channels. A Tile that wide has the hardware's 128-byte swizzle.
template <int Height, int Width>
struct alignas(1024) Panels {
  static constexpr int kHeight = Height, kCount = Width / 64, kPanelBytes = Height * 128;
  Tile<Height, 64> panels[kCount];

  DEVICE_MEMBER uint16_t* chunk(int row, int index) { return panels[index / 8].chunk(row, index % 8); }
  DEVICE_MEMBER uint16_t& at(int row, unsigned channel) { return chunk(row, channel / 8)[channel % 8]; }
};

// Panels for rows of so many bytes, of any element type. The last panel may be only partly used.
template <int Height, int Bytes>
using BytePanels = Panels<Height, (Bytes + 127) / 128 * 64>;

// Describes Panels to the tensor cores, as an operand that is summed along its channels or along its rows.
template <int Height>
class Operand {
  static constexpr uint32_t kPanel = Height * 128 / 16;         // descriptors count in 16 bytes
  static constexpr uint32_t kHigh = 1u << 30 | 8 * 128 / 16;  // the swizzle, and the stride of 8 rows
  uint32_t low;

  DEVICE_MEMBER uint64_t at(uint32_t offset) const { return uint64_t{kHigh} << 32 | (low + offset); }

 public:
  DEVICE_MEMBER explicit Operand(const void* first) : low((shared_address(first) & 0x3ffff) / 16 | kPanel << 16) {}

  DEVICE_MEMBER uint64_t channels(int step) const { return at(step / 4 * kPanel + step % 4 * 2); }
  DEVICE_MEMBER uint64_t rows(int step) const { return at(step * 128); }
};

// 64 rows of 16 channels, unswizzled: a left operand for a single product.
struct alignas(128) UnswizzledOperand {
  uint4 chunks[2][64];

  DEVICE_MEMBER uint64_t operand() const {
    return uint64_t{8} << 32 | (shared_address(this) & 0x3ffff) / 16 | 64 << 16;  // strides of 8 rows and of a chunk
  }
};

#ifndef __CUDACC__
#include "host/wgmma.h"
#else

// Keeps the compiler from moving work on these registers across the start or the end of a product.
template <int N>
DEVICE void pin(Accumulator<N>& d) {
  d.each([](float& x, int, int) { asm volatile("" : "+f"(x) :: "memory"); });
}

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
DEVICE void wait_products() { asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(Pending) : "memory"); }

#define NAMES_64 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15" \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_80 NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define NAMES_128 NAMES_80 \
  ", %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_192 NAMES_128 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define NAMES_256 NAMES_192 \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define BLOCK(b) "+f"(d.values[b][0]), "+f"(d.values[b][1]), "+f"(d.values[b][2]), "+f"(d.values[b][3])
#define BLOCKS(b) BLOCK(b), BLOCK(b + 1), BLOCK(b + 2), BLOCK(b + 3), BLOCK(b + 4), BLOCK(b + 5), BLOCK(b + 6), BLOCK(b + 7)
#define VALUES_64 BLOCKS(0)
#define VALUES_80 VALUES_64, BLOCK(8), BLOCK(9)
#define VALUES_128 VALUES_64, BLOCKS(8)
#define VALUES_192 VALUES_128, BLOCKS(16)
#define VALUES_256 VALUES_192, BLOCKS(24)
#define PRODUCT_OF(kind, n, operands, ...)                                                    \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n kind " {" NAMES_##n "}, " operands ";" \
               : VALUES_##n : __VA_ARGS__, "n"(int{Add}), "n"(int{AlongRows}))
// Only 16-bit products take the last operands, which ask for a transposition.
#define PRODUCT(n, operands, transposition, ...)                                                               \
  if constexpr (N == n && sizeof(typename T::Bits) == 1) PRODUCT_OF("k32.f32.e4m3.e4m3", n, operands, __VA_ARGS__); \
  else if constexpr (N == n && kIsHalf<T>) PRODUCT_OF("k16.f32.f16.f16", n, operands transposition, __VA_ARGS__);   \
  else if constexpr (N == n) PRODUCT_OF("k16.f32.bf16.bf16", n, operands transposition, __VA_ARGS__)

// d = a b, plus d if Add. b is summed along its channels (keys), or AlongRows (values), which e4m3 cannot be.
// An e4m3 product keeps only 14 bits of d, so long sums must be moved to fp32 registers.
template <bool Add, bool AlongRows, class T = Element, int N>
DEVICE void multiply(Accumulator<N>& d, uint64_t a, uint64_t b) {
  static_assert(N == 64 || N == 80 || N == 128 || N == 192 || N == 256);
  PRODUCT(64, "%32, %33, %34, 1, 1", ", 0, %35", "l"(a), "l"(b));
  PRODUCT(80, "%40, %41, %42, 1, 1", ", 0, %43", "l"(a), "l"(b));
  PRODUCT(128, "%64, %65, %66, 1, 1", ", 0, %67", "l"(a), "l"(b));
  PRODUCT(192, "%96, %97, %98, 1, 1", ", 0, %99", "l"(a), "l"(b));
  PRODUCT(256, "%128, %129, %130, 1, 1", ", 0, %131", "l"(a), "l"(b));
}

// The same with a in registers.
template <bool Add, bool AlongRows, class T = Element, int N>
DEVICE void multiply(Accumulator<N>& d, const uint32_t (&a)[4], uint64_t b) {
  static_assert(N % 64 == 0 && N <= 256);
#define INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b)
  PRODUCT(64, "{%32, %33, %34, %35}, %36, %37, 1, 1", ", %38", INPUTS);
  PRODUCT(128, "{%64, %65, %66, %67}, %68, %69, 1, 1", ", %70", INPUTS);
  PRODUCT(192, "{%96, %97, %98, %99}, %100, %101, 1, 1", ", %102", INPUTS);
  PRODUCT(256, "{%128, %129, %130, %131}, %132, %133, 1, 1", ", %134", INPUTS);
#undef INPUTS
}

#endif

// The first of this warp's 16 rows among its warpgroup's 64.
DEVICE int warp_row() { return thread_index() / 32 % 4 * 16; }
