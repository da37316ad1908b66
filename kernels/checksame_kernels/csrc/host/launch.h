// The emulator's entry point: runs the kernel KERNEL_NAME on a CPU. The build includes this after the kernel's source.
#pragma once

#if __has_include(<sanitizer/asan_interface.h>)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_UNPOISON_MEMORY_REGION(...)
#endif

namespace {

constexpr size_t kStackBytes = (64 << 10) + 320;  // uneven, or all stack tops would share a few cache sets
const void* arguments;

template <class Params>
void call(void (*kernel)(Params)) {
  Params params;
  memcpy(&params, arguments, sizeof(params));  // the caller's copy may be less aligned
  kernel(params);
}

void run_thread() {
  call(KERNEL_NAME);
  if (!host::self().copies.empty()) host::fail("a thread ended with copies in flight");
  host::end_thread();
}

void run_block() {
  alignas(16) static char stacks[host::kThreads][kStackBytes];
  ASAN_UNPOISON_MEMORY_REGION(stacks, sizeof(stacks));  // the last fibers never left their frames
  memset(host::shared_bytes, 0xff, sizeof(host::shared_bytes));  // NaN in every format
  memset(host::named_barriers, 0, sizeof(host::named_barriers));
  for (int i = 0; i < host::kThreads; ++i) {
    host::Thread& thread = host::threads[i];
    thread.exchanges = thread.open_group = 0;
    thread.copies.clear();
    thread.fiber.start(stacks[i], kStackBytes, run_thread);
    host::warps[i / 32].resumes_at = i / 32 * 32;
  }
  host::resume(host::launcher, 0);
}

}  // namespace

// Returns null, or why the launch failed. Not reentrant.
extern "C" __attribute__((visibility("default"))) const char* launch(int blocks, const void* params) {
  arguments = params;
  host::failure = nullptr;
  gridDim.x = blocks;
  for (blockIdx.x = 0; blockIdx.x < gridDim.x && !host::failure; ++blockIdx.x) run_block();
  return host::failure;
}
