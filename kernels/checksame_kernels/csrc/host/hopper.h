// The functions of sm90/ptx.cuh in plain C++.
#pragma once
#include <algorithm>

#include "host/ptx.h"

inline uint32_t shared_address(const void* pointer) { return static_cast<const char*>(pointer) - host::shared_memory(); }

inline int uniform(int x) {
  if (__shfl_sync(~0u, x, 0) != x) host::fail("a warp disagrees on a value that it takes to be uniform");
  return x;
}

inline bool elect_lane() { return threadIdx.x % 32 == 0; }
inline void sync_named(int id, int threads) { host::pass_barrier(host::named_barriers[id], threads, true); }
inline void arrive_named(int id, int threads) { host::pass_barrier(host::named_barriers[id], threads, false); }

template <int Count> void raise_registers() {}
template <int Count> void lower_registers() {}
inline void fence_async_proxy() {}
inline void publish_barriers() {}
inline void admit_next_kernel() {}
inline void prefetch_line(const void*) {}
inline void prefetch_map(const TensorMap&) {}

namespace host {

// Copies that report to a barrier. They land only when someone waits there.
struct Transfer {
  const void* barrier;
  std::vector<PendingCopy> chunks;
  bool is_bulk;  // it counts as its bytes, not as an arrival
};

inline std::vector<Transfer> transfers;

// The 128-byte swizzle is a function of the address.
inline uint32_t swizzled(uint32_t address) { return address ^ (address >> 7 & 7) << 4; }

}  // namespace host

class Barrier {
  int32_t bytes;
  uint32_t arrivals : 15, missing : 15, phase : 1;

  void count(int arrived, int announced) {
    if (missing < arrived) host::fail("a barrier got more arrivals than it expects");
    missing -= arrived, bytes += announced;
    if (missing == 0 && bytes == 0) missing = arrivals, phase ^= 1;
  }

  bool passed_after_landing(int parity) {
    const auto land = [&](const host::Transfer& transfer) {
      if (transfer.barrier != this) return false;
      for (const host::PendingCopy& chunk : transfer.chunks) chunk.land();
      transfer.is_bulk ? count(0, -16 * static_cast<int>(transfer.chunks.size())) : count(1, 0);
      return true;
    };
    auto& all = host::transfers;
    if (phase == parity) all.erase(std::remove_if(all.begin(), all.end(), land), all.end());
    return phase != parity;
  }

 public:
  void init(int count) {
    host::transfers.clear();  // those of a launch that failed
    bytes = phase = 0, arrivals = missing = count;
  }

  void arrive_if(bool condition) { if (condition) count(1, 0); }
  void arrive_expecting(int announced) { count(1, announced); }

  void arrive_warp(bool condition = true) {
    __syncwarp();
    arrive_if(elect_lane() && condition);
  }

  void arrive_after_copies() {
    host::transfers.push_back({this, std::move(host::self().copies), false});
    host::self().copies.clear();
  }

  // Every other time, copies are taken to have landed by now, so that both answers occur.
  bool has_passed(int parity) const {
    static bool passed, lands;
    host::meet(host::Meeting::kWait, [&] {
      passed = (lands = !lands) ? const_cast<Barrier*>(this)->passed_after_landing(parity) : phase != parity;
    });
    return passed;
  }

  void wait(int parity) const {
    host::meet(host::Meeting::kWait, [&] {
      host::block_until([&] { return const_cast<Barrier*>(this)->passed_after_landing(parity); });
    });
  }
};

namespace host {

// A TMA load of one box. Rows and channels outside the map become zeros.
inline void copy_rows(void* target, const TensorMap& m, int channel, const int (&origin)[4], Barrier& landed) {
  check_shared(target, 1024);
  if (channel < 0 || channel >= m.channels) fail("a bulk copy leaves the channels");
  Transfer transfer = {&landed, {}, true};
  for (int row = 0; row < m.axes[0].box * m.axes[1].box; ++row) {
    uint64_t source = m.address + 2 * int64_t{channel};
    int64_t rest = row;
    bool inside = true;
    for (int i = 0; i < 4; rest /= m.axes[i++].box) {
      const int64_t index = origin[i] + rest % m.axes[i].box;
      inside &= index >= 0 && index < m.axes[i].size;
      source += static_cast<uint64_t>(index) * m.axes[i].stride;
    }
    for (int offset = 0; offset < 128; offset += 16) {
      char* chunk = shared_memory() + swizzled(shared_address(target) + 128 * row + offset);
      memset(chunk, 0xff, 16);
      transfer.chunks.push_back({chunk, inside && channel + offset / 2 < m.channels ? reinterpret_cast<char*>(source + offset) : nullptr, 0});
    }
  }
  transfers.push_back(std::move(transfer));
}

}  // namespace host

inline void copy_box(void* shared, const TensorMap& map, int channel, const Box& box, Barrier& landed) {
  host::copy_rows(shared, map, channel, {box.row, box.shift, box.wrap(), box.page}, landed);
}

inline void copy_query_box(void* shared, const TensorMap& map, int channel, int head, int token, Barrier& landed) {
  host::copy_rows(shared, map, channel, {head, token, 0, 0}, landed);
}

inline void store_if(bool condition, void* global, uint4 x) {
  if (condition && reinterpret_cast<uintptr_t>(global) % 16 != 0) host::fail("a store is misaligned");
  if (condition) memcpy(global, &x, 16);
}

inline void store_if(bool condition, void* global, uint32_t low, uint32_t high) {
  if (condition && reinterpret_cast<uintptr_t>(global) % 8 != 0) host::fail("a store is misaligned");
  if (condition) *static_cast<uint2*>(global) = {low, high};
}

inline void store_matrices(void* row, const uint32_t (&m)[4]) {
  host::check_shared(row);
  const auto& rows = host::exchange<uint32_t[32][4]>(host::Meeting::kMatrices, [&](auto& all, int lane) {
    for (int i = 0; i < 4; ++i) all[8 * i + lane / 4][lane % 4] = m[i];
  });
  memcpy(row, rows[threadIdx.x % 32], 16);
}
