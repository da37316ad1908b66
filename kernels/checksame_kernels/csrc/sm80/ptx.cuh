// The PTX that the sm80 kernels use. host/ptx.h gives the same functions in plain C++.
#pragma once
#include <stdint.h>

struct Half { using Bits = uint16_t; };
struct BFloat16 { using Bits = uint16_t; };
struct Float { using Bits = uint32_t; };

template <class T> constexpr bool kIsHalf = false;
template <> inline constexpr bool kIsHalf<Half> = true;

#ifndef __CUDACC__
#include "host/ptx.h"
#else

#define DEVICE static __device__ __forceinline__
#define DEVICE_MEMBER __device__ __forceinline__

template <class T>
DEVICE T& dynamic_shared() {
  extern __shared__ __align__(1024) char shared_bytes[];
  return *reinterpret_cast<T*>(shared_bytes);
}

// A kernel launched as `overlapping` must call this before it touches memory that earlier kernels use.
DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// threadIdx.x, read afresh: what depends on it is not hoisted out of loops, where it would hold registers.
DEVICE unsigned thread_index() {
  unsigned index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

DEVICE uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Gives `word` without reading, unless `condition`. With no branch, the thread waits only where it uses the result.
DEVICE uint32_t load_if(bool condition, const int32_t* constant, uint32_t word = 0) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p ld.global.nc.b32 %0, [%2]; }"
               : "+r"(word) : "r"(int{condition}), "l"(constant));
  return word;
}

// Copies 16 bytes, or writes zeros without reading `source`.
// No L2 eviction hint: with one, ptxas 13.0 gives some kernels an illegal instruction (an odd descriptor register).
DEVICE void copy_async(void* shared, const void* source, bool live) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
               :: "r"(shared_address(shared)), "l"(source), "r"(live ? 16 : 0) : "memory");
}

// The same for 16 or 8 bytes of a row that is not aligned to cache lines: L2 does not fetch the rest of the line.
// Does nothing unless `condition`.
template <int Bytes>
DEVICE void copy_exactly(void* shared, const void* source, bool live, bool condition = true) {
#define COPY(cache) \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %4, 0; @p cp.async." cache ".shared.global [%0], [%1], %2, %3; }" \
               :: "r"(shared_address(shared)), "l"(source), "n"(Bytes), "r"(live ? Bytes : 0), "r"(int{condition}) : "memory")
  if constexpr (Bytes == 16) COPY("cg");
  else COPY("ca");
#undef COPY
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most Pending of this thread's committed groups are in flight.
template <int Pending>
DEVICE void wait_copies() { asm volatile("cp.async.wait_group %0;" :: "n"(Pending) : "memory"); }

// Four 8 x 8 matrices; lanes 8i .. 8i + 7 give the rows of matrix i.
DEVICE void load_matrices(uint32_t (&m)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(shared_address(row)) : "memory");
}

DEVICE void load_matrices_transposed(uint32_t (&m)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(shared_address(row)) : "memory");
}

// c (16 x 8) += a (16 x 16) b (16 x 8)
template <class T>
DEVICE void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define MMA(type)                                                                    \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "                 \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"              \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                               \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kIsHalf<T>) MMA("f16");
  else MMA("bf16");
#undef MMA
}

template <class T>
DEVICE uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (kIsHalf<T>) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

template <class T>
DEVICE float to_float(typename T::Bits bits) {
  if constexpr (kIsHalf<T>) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  } else {
    return __uint_as_float(uint32_t{bits} << (32 - 8 * sizeof(bits)));
  }
}

#if __CUDA_ARCH__ >= 890
DEVICE uint2 e4m3_to_halves(uint32_t bytes) {
  uint2 halves;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(halves.x), "=r"(halves.y) : "r"(bytes));
  return halves;
}

DEVICE uint16_t floats_to_e4m3_pair(float low, float high) {
  uint16_t bytes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bytes) : "f"(high), "f"(low));
  return bytes;
}
#endif

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The relative error is at most 2^-11.
DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float fast_sin(float x) { return __sinf(x); }
DEVICE float fast_cos(float x) { return __cosf(x); }

// Returns the old count, and wraps to zero after `last`. Releases earlier writes and acquires those of others.
DEVICE uint32_t count_arrival(uint32_t* counter, uint32_t last) {
  uint32_t old;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(old) : "l"(counter), "r"(last) : "memory");
  return old;
}

#endif
