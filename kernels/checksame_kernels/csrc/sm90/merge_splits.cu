// Merges the split-KV partial results of a Hopper kernel, as a programmatic dependent launch. One block would be too
// slow for a tile's rows, so each split of a tile gets SLICES blocks, and the rows are divided among them all.
#include "common/partials.cuh"
#include "sm90/ptx.cuh"

constexpr int kQuads = V_DIM / 4, kRowsAtOnce = THREADS / kQuads;
static_assert(THREADS % kQuads == 0);

extern "C" __global__ void __launch_bounds__(THREADS) merge_splits(const __grid_constant__ AttentionParams p) {
  const int tasks = plan_header(p).split_items ? ticket_count(p) * SLICES : 0;
  for (int task = blockIdx.x; task < tasks; task += gridDim.x) {
    const Work work = work_for(p, task / SLICES);
    if (work.splits == 1) continue;
    await_previous_kernel();
    const PartialRows<V_DIM> partials(p, work);
    const int slice = task % SLICES * work.splits + work.split, channel = threadIdx.x % kQuads * 4;
    for (int row = slice * kRowsAtOnce + threadIdx.x / kQuads; row < work.rows; row += SLICES * work.splits * kRowsAtOnce) {
      const Partial total = work.splits <= 4 ? partials.merged<4>(work.splits, row, channel)
                                             : partials.merged<11>(work.splits, row, channel);
      store_output(p, work, row, channel, total);
    }
  }
  await_previous_kernel();  // even with nothing to merge: later work on the stream waits only for this kernel
}
