// One CUDA block on a CPU: a fiber for each thread.
//
// A warp's lanes take turns, each running to the next point where the warp meets. A warp keeps the processor
// until it has to wait, so it runs as far ahead of the others as a missing barrier would let it.
#pragma once
#include <stdlib.h>
#include <string.h>

#include <vector>

#include "host/fibers.h"

namespace host {

constexpr int kThreads = THREADS, kWarps = kThreads / 32;
constexpr size_t kSharedRoom = SHARED_BYTES / 1024 * 1024 + 1024;

enum class Meeting { kShuffle, kMatrices, kProduct, kWait, kExit };

struct PendingCopy {
  void* target;
  const void* source;  // null for zeros
  int group, bytes = 16;

  void land() const { source ? memcpy(target, source, bytes) : memset(target, 0, bytes); }
};

struct Thread {
  Fiber fiber;
  Meeting waits_at;
  int exchanges;  // so far; their parity picks the warp's buffer
  int open_group;
  std::vector<PendingCopy> copies;
};

struct Warp {
  int resumes_at;  // a thread, or -1 once the warp has ended
};

struct CountingBarrier {
  int arrived, generation;
};

struct Index {
  unsigned x;
};

inline Index threadIdx, blockIdx, gridDim;
inline Thread threads[kThreads];
inline Warp warps[kWarps];
inline CountingBarrier named_barriers[16];
alignas(1024) inline char shared_bytes[kSharedRoom];
inline int running, fruitless_turns;
inline Fiber launcher;
inline const char* failure;

inline Thread& self() { return threads[running]; }
inline char* shared_memory() { return shared_bytes; }

inline void resume(Fiber& current, int thread) {
  running = thread;
  threadIdx.x = thread;
  current.switch_to(threads[thread].fiber);
}

// Abandons the launch, which reports `reason`.
inline void fail(const char* reason) {
  failure = reason;
  self().fiber.switch_to(launcher);
}

// Gives the processor to the next warp that has not ended, or to the launcher if there is none.
inline void yield_warp() {
  for (int offset = 1; offset <= kWarps; ++offset) {
    const int thread = warps[(running / 32 + offset) % kWarps].resumes_at;
    if (thread == running) return;
    if (thread >= 0) return resume(self().fiber, thread);
  }
  self().fiber.switch_to(launcher);
}

// Returns once every lane of the warp has arrived, and the last of them has run `together`.
template <class Together>
void meet(Meeting meeting, Together together) {
  self().waits_at = meeting;
  if (running % 32 != 0 && threads[running - 1].waits_at != meeting) fail("the lanes of a warp diverged");
  if (running % 32 == 31) together();
  resume(self().fiber, running % 32 == 31 ? running - 31 : running + 1);
}

// For `together`: lets other warps run until `ready()`.
template <class Ready>
void block_until(Ready ready) {
  warps[running / 32].resumes_at = running;
  fruitless_turns = 0;
  while (!ready()) {
    if (++fruitless_turns > kWarps) fail("deadlock: every warp waits at a barrier");
    yield_warp();
  }
  fruitless_turns = 0;
}

inline void pass_barrier(CountingBarrier& barrier, int count, bool wait) {
  meet(Meeting::kWait, [&] {
    const int generation = barrier.generation;
    if ((barrier.arrived += 32) == count) barrier = {0, generation + 1};
    if (wait) block_until([&] { return barrier.generation != generation; });
  });
}

inline void end_thread() {
  meet(Meeting::kExit, [] {
    warps[running / 32].resumes_at = -1;
    fruitless_turns = 0;
    yield_warp();
  });
}

// Lets a warp's lanes trade data: each calls give(buffer, lane), and then all may read the buffer. Early lanes
// reach the next exchange while late ones still read this one, hence two buffers.
template <class Buffer, class Give>
const Buffer& exchange(Meeting meeting, Give give) {
  static Buffer buffers[2];
  Buffer& buffer = buffers[self().exchanges++ % 2];
  give(buffer, running % 32);
  meet(meeting, [] {});
  return buffer;
}

inline void check_shared(const void* pointer, size_t alignment = 16) {
  const size_t offset = static_cast<const char*>(pointer) - shared_memory();
  if (offset + 1 > SHARED_BYTES || offset % alignment != 0) fail("a shared-memory access is out of range or misaligned");
}

}  // namespace host
