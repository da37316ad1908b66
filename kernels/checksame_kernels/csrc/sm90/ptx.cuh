// Hopper's barriers and bulk copies. host/hopper.h gives the same in plain C++.
#pragma once
#include "sm80/ptx.cuh"
#include "sm90/params.h"

constexpr int kWarpgroup = 128;

// A place in a ring of buffers, with the parity of its barriers' phase on this lap.
template <int Stages>
struct RingPlace {
  int stage = 0, parity = 0;

  DEVICE_MEMBER void advance() {
    if (++stage == Stages) stage = 0, parity ^= 1;
  }

  DEVICE_MEMBER int previous() const { return (stage ? stage : Stages) - 1; }
  DEVICE_MEMBER RingPlace back() const { return {previous(), parity ^ !stage}; }

  static DEVICE_MEMBER RingPlace at(unsigned step) { return {static_cast<int>(step % Stages), static_cast<int>(step / Stages % 2)}; }
};

constexpr int kRowAxis = 1 << 30;

// A place in a pool's tensor map; see sm90/boxes.cuh. The head has no axis: it is a part of the channel.
struct Box {
  int row, shift, head, page;

  DEVICE_MEMBER int wrap() const { return row > 0 ? kRowAxis : 0; }
};

#ifndef __CUDACC__
#include "host/hopper.h"
#else

// Tells the compiler that the warp agrees on `x`, so that it and the loops that it steers use uniform registers.
DEVICE int uniform(int x) { return __shfl_sync(~0u, x, 0); }

// True in one lane of a converged warp.
DEVICE bool elect_lane() {
  int elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }" : "=r"(elected));
  return elected;
}

template <int Count>
DEVICE void raise_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(Count)); }

template <int Count>
DEVICE void lower_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(Count)); }

DEVICE void sync_named(int id, int threads) { asm volatile("bar.sync %0, %1;" :: "r"(id), "r"(threads) : "memory"); }
DEVICE void arrive_named(int id, int threads) { asm volatile("bar.arrive %0, %1;" :: "r"(id), "r"(threads) : "memory"); }

// Orders ordinary accesses to shared memory before those of the tensor cores and the copy engine.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

DEVICE void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// The next kernel may start early, and then waits for this one's results in await_previous_kernel.
DEVICE void admit_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }

// An mbarrier. A phase ends when all its arrivals, and all the bytes that they announced, are in.
class Barrier {
  uint64_t state;

 public:
  DEVICE_MEMBER uint32_t address() const { return shared_address(&state); }

  DEVICE_MEMBER void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(address()), "r"(arrivals) : "memory");
  }

  // Predicated, not branched: it sits between products that are in flight.
  DEVICE_MEMBER void arrive_if(bool condition) {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }"
                 :: "r"(address()), "r"(int{condition}) : "memory");
  }

  // One arrival for the whole warp.
  DEVICE_MEMBER void arrive_warp(bool condition = true) {
    __syncwarp();
    arrive_if(elect_lane() && condition);
  }

  DEVICE_MEMBER void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(address()), "r"(bytes) : "memory");
  }

  // Arrives when this thread's earlier copy_async calls have landed.
  DEVICE_MEMBER void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" :: "r"(address()) : "memory");
  }

  DEVICE_MEMBER bool has_passed(int parity) const {
    int passed;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
                 : "=r"(passed) : "r"(address()), "r"(parity) : "memory");
    return passed;
  }

  // A new barrier counts as having passed a phase of parity 1.
  DEVICE_MEMBER void wait(int parity) const {
    asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }"
                 :: "r"(address()), "r"(parity) : "memory");
  }
};

DEVICE void prefetch_line(const void* global) { asm volatile("prefetch.global.L1 [%0];" :: "l"(global)); }

DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" :: "l"(&map)); }

DEVICE void copy_box(void* shared, const TensorMap& map, int channel, const Box& box, Barrier& landed) {
  asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];"
               :: "r"(shared_address(shared)), "l"(&map), "r"(channel), "r"(box.row), "r"(box.shift), "r"(box.wrap()),
                  "r"(box.page), "r"(landed.address()) : "memory");
}

DEVICE void copy_query_box(void* shared, const TensorMap& map, int channel, int head, int token, Barrier& landed) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1, {%2, %3, %4}], [%5];"
               :: "r"(shared_address(shared)), "l"(&map), "r"(channel), "r"(head), "r"(token), "r"(landed.address())
               : "memory");
}

DEVICE void store_if(bool condition, void* global, uint4 x) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }"
               :: "r"(int{condition}), "l"(global), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w) : "memory");
}

DEVICE void store_if(bool condition, void* global, uint32_t low, uint32_t high) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.b32 [%1], {%2, %3}; }"
               :: "r"(int{condition}), "l"(global), "r"(low), "r"(high) : "memory");
}

// The inverse of load_matrices.
DEVICE void store_matrices(void* row, const uint32_t (&m)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :: "r"(shared_address(row)), "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3]) : "memory");
}

#endif

DEVICE int warp_index() { return uniform(threadIdx.x / 32); }
