// Merges the split-KV partial results of a top-k kernel. A block takes one head of one token.
#include "common/partials.cuh"
#include "sm90/ptx.cuh"
#include "topk/lists.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) merge_topk(const __grid_constant__ TopkParams p) {
  const int token = quotient(blockIdx.x, p.attention.group), head = blockIdx.x - token * p.attention.group.value;
  const Work work = topk_work(p, token, head / p.tile_rows, 0);
  const PartialRows<4 * THREADS> partials(p.attention, work);
  const int row = head - work.first_row, channel = 4 * threadIdx.x;
  if (p.attention.sinks) prefetch_line(p.attention.sinks + head);
  if constexpr (OVERLAPS) await_previous_kernel();
  const Partial total = work.splits <= 4 ? partials.merged<4>(work.splits, row, channel)
                                         : partials.merged<8>(work.splits, row, channel);
  store_output(p.attention, work, row, channel, total);
}
