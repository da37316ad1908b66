// One CUDA block on a CPU: a fiber for each thread.
//
// A warp's lanes take turns, each running to the next point where the warp meets. A warp keeps the processor
// until it reaches a block barrier, so it runs as far ahead of the others as a missing barrier would let it.
#pragma once
#include <stdlib.h>
#include <string.h>

#include <vector>

#include "host/fibers.h"

namespace host {

enum class Meeting { kShuffle, kLoadMatrices, kMma, kBarrier, kExit };

struct PendingCopy {
  void* target;
  const void* source;  // null for zeros
  int group;
};

struct Thread {
  Fiber fiber;
  Meeting waits_at;
  int exchanges;  // so far; their parity picks the warp's buffer
  int open_group;
  std::vector<PendingCopy> copies;
};

struct Index {
  unsigned x;
};

inline Index threadIdx, blockIdx, gridDim;
inline std::vector<Thread> threads;
inline char* shared_memory;
inline size_t shared_bytes;
inline Fiber launcher;
inline const char* failure;

inline Thread& self() { return threads[threadIdx.x]; }

// Abandons the launch, which reports `reason`.
inline void fail(const char* reason) {
  failure = reason;
  self().fiber.switch_to(launcher);
}

inline void pass_to(unsigned next) {
  Thread& current = self();
  threadIdx.x = next;
  current.fiber.switch_to(threads[next].fiber);
}

// Returns once every lane of the warp (or, for a barrier, every thread of the block) has arrived.
inline void meet(Meeting meeting) {
  const unsigned thread = threadIdx.x;
  const bool whole_block = meeting >= Meeting::kBarrier;
  self().waits_at = meeting;
  if (thread % 32 != 0 && threads[thread - 1].waits_at != meeting) fail("the lanes of a warp diverged");
  if (whole_block && threads[0].waits_at != meeting) fail("not every thread reached a barrier");

  if (!whole_block) pass_to(thread % 32 == 31 ? thread - 31 : thread + 1);
  else if (thread + 1 < threads.size()) pass_to(thread + 1);
  else if (meeting == Meeting::kBarrier) pass_to(0);
  else self().fiber.switch_to(launcher);
}

// Lets a warp's lanes trade data: each calls give(buffer, lane), and then all may read the buffer. Early lanes
// reach the next exchange while late ones still read this one, hence two buffers.
template <class Buffer, class Give>
const Buffer& exchange(Meeting meeting, Give give) {
  static Buffer buffers[2];
  Buffer& buffer = buffers[self().exchanges++ % 2];
  give(buffer, threadIdx.x % 32);
  meet(meeting);
  return buffer;
}

inline void check_shared_chunk(const void* pointer) {
  const size_t offset = static_cast<const char*>(pointer) - shared_memory;
  if (offset >= shared_bytes || offset % 16 != 0) fail("a shared-memory access is out of range or misaligned");
}

}  // namespace host
