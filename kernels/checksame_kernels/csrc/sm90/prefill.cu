// Paged prefill on wgmma, with warp specialisation; docs/kernel-design.md has the reasons.
//
// A producer warpgroup loads, and up to three consumer warpgroups take 64 rows each. A consumer issues one step's QK
// together with the PV of the step before. The steps of successive work items form one such stream.
#include "sm90/prefill_loads.cuh"
#if FP8_PRODUCTS
#include "sm90/prefill_steps_fp8.cuh"
#else
#include "sm90/prefill_steps.cuh"
#endif

DEVICE void run_consumer(const AttentionParams& p, SharedMemory& shared, int index) {
  Consumer consumer(p, shared, index);
  if (!consumer.begin_item()) return;
  if (index == kConsumers - 1) consumer.pass_turn();
  consumer.first_step();
  for (;;) {
    consumer.output.clear();
    while (consumer.has_steps()) consumer.step(false);
    const OnlineSoftmax ended = consumer.end_item();
    if (consumer.begin_item()) {
      consumer.step(true);
      consumer.store_previous_item(ended, consumer.output);
    } else {
      if (index == 0) consumer.await_turn();  // takes up the last consumer's last pass
      consumer.add_last_values();
      consumer.store_previous_item(ended, consumer.output);
      return;
    }
  }
}

DEVICE void prepare_block(const HopperParams& h, SharedMemory& shared) {
  if (const int stage = threadIdx.x; stage < kStages) {
    shared.k_barriers.landed[stage].init(KeyCopier::kArrivals);
    shared.v_barriers.landed[stage].init(kFp8Products ? kWarpgroup : KeyCopier::kArrivals);
    shared.k_barriers.released[stage].init(kConsumerWarps), shared.v_barriers.released[stage].init(kConsumerWarps);
#if FP8_PRODUCTS
    shared.v_arrived[stage].init(KeyCopier::kArrivals);
#endif
    if (stage < kQueryStages) shared.q_barriers.landed[stage].init(kWarpgroup + 1), shared.q_barriers.released[stage].init(32 * kConsumerWarps);
    publish_barriers();
  }
  if (kBulkCopies && threadIdx.x == 32) prefetch_map(h.k), prefetch_map(h.v);
  if (threadIdx.x == 64) prefetch_line(plan_items(h.attention) + quotient(blockIdx.x, h.attention.kv_heads));
  __syncthreads();
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) prefill(const __grid_constant__ HopperParams h) {
  constexpr int kAllRegisters = 512 / (kConsumers + 1) / 8 * 8 * (kConsumers + 1);  // of one thread of each warpgroup
  SharedMemory& shared = dynamic_shared<SharedMemory>();
  const int warpgroup = warp_index() / 4;
  prepare_block(h, shared);
  admit_next_kernel();
  if (warpgroup == 0) {
    if constexpr (kConsumers > 1) lower_registers<LOADER_REGISTERS>();
    run_loader(h, shared);
  } else {
    if constexpr (kConsumers > 1) raise_registers<(kAllRegisters - LOADER_REGISTERS) / kConsumers / 8 * 8>();
    run_consumer(h.attention, shared, warpgroup - 1);
  }
}
