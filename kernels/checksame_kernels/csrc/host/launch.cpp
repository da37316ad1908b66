// Builds the kernel KERNEL_NAME of KERNEL_SOURCE for a CPU, behind one C function.
#include KERNEL_SOURCE

namespace {

constexpr size_t kStackBytes = (64 << 10) + 320;  // uneven, or all stack tops would share a few cache sets
const void* arguments;

template <class Params>
void call(void (*kernel)(Params)) {
  kernel(*static_cast<const Params*>(arguments));
}

void run_thread() {
  call(KERNEL_NAME);
  if (!host::self().copies.empty()) host::fail("a thread ended with copies in flight");
  host::meet(host::Meeting::kExit);
}

}  // namespace

// Returns null, or why the launch failed. Not reentrant.
extern "C" __attribute__((visibility("default"))) const char* launch(int blocks, const void* params) {
  alignas(16) static char stacks[THREADS][kStackBytes];
  alignas(1024) static char shared[SHARED_BYTES + 1];
  arguments = params;
  host::shared_memory = shared;
  host::shared_bytes = SHARED_BYTES;
  host::threads.resize(THREADS);
  host::failure = nullptr;
  gridDim.x = blocks;

  for (blockIdx.x = 0; blockIdx.x < gridDim.x && !host::failure; ++blockIdx.x) {
    memset(shared, 0xff, SHARED_BYTES);  // NaN in every format
    for (int i = 0; i < THREADS; ++i) {
      host::Thread& thread = host::threads[i];
      thread.exchanges = thread.open_group = 0;
      thread.copies.clear();
      thread.fiber.start(stacks[i], kStackBytes, run_thread);
    }
    threadIdx.x = 0;
    host::launcher.switch_to(host::threads[0].fiber);
  }
  return host::failure;
}
