// Top-k MLA on wgmma for tiles of 8, 16 or 32 heads; docs/topk-kernels.md has the reasons.
//
// A product has 64 rows but as few as 8 columns, so both products are transposed: keys by heads, then channels by
// heads. In a persistent block one warpgroup computes, and another gathers the keys.
#include "common/partials.cuh"
#include "sm90/topk_ring.cuh"
#include "sm90/wgmma_narrow.cuh"

constexpr int kComputingBarrier = 1, kChains = 2;
constexpr int kLaneHeads = kRows / 4;  // the columns of an accumulator that a lane holds

struct SharedMemory {
  RingTiles tiles;
  Panels<kRows, kDim> q;
  RingState state;
  alignas(16) float by_warp[kRows][4];  // each warp's maximum, or sum, over its keys
};
static_assert(sizeof(SharedMemory) <= SHARED_BYTES);

using Scores = Accumulator<kRows>;
using Output = Accumulator<kRows>[kLatentDim / 64];
using ByHead = float[kLaneHeads];

DEVICE int head_index(int column) { return column / 8 * 2 + column % 2; }
DEVICE int lane_head(int index) { return index / 2 * 8 + index % 2 + lane_column(); }

// Combines each head's values over the warpgroup. Another barrier must come before the next call.
template <class F>
DEVICE void reduce_heads(SharedMemory& shared, ByHead& values, F combined) {
#pragma unroll
  for (int i = 0; i < kLaneHeads; ++i) {
#pragma unroll
    for (int bit = 4; bit < 32; bit *= 2) values[i] = combined(values[i], __shfl_xor_sync(~0u, values[i], bit));
  }
#pragma unroll
  for (int i = 0; i < kLaneHeads; ++i) {
    if (lane_row(0) == 0) shared.by_warp[lane_head(i)][warp_row() / 16] = values[i];
  }
  sync_named(kComputingBarrier, kWarpgroup);
#pragma unroll
  for (int i = 0; i < kLaneHeads; ++i) {
    const float4 all = *reinterpret_cast<const float4*>(shared.by_warp[lane_head(i)]);
    values[i] = combined(combined(all.x, all.y), combined(all.z, all.w));
  }
}

// The online softmax down the columns, in base-2 logits. `sum` covers this lane's keys only.
struct ColumnSoftmax {
  ByHead peak, sum;

  DEVICE_MEMBER ColumnSoftmax() {
#pragma unroll
    for (int i = 0; i < kLaneHeads; ++i) peak[i] = minus_infinity(), sum[i] = 0.f;
  }

  // Turns logits into weights, and returns whether earlier weights shrink: by `decay`.
  DEVICE_MEMBER bool absorb(SharedMemory& shared, Scores& logits, ByHead& decay) {
    ByHead top = {};
    bool shrinks = false;
    logits.each([&](float& x, int half, int column) {
      const int i = head_index(column);
      top[i] = fmaxf(half ? top[i] : peak[i], x);
    });
    reduce_heads(shared, top, [](float a, float b) { return fmaxf(a, b); });
#pragma unroll
    for (int i = 0; i < kLaneHeads; ++i) {
      shrinks |= top[i] != peak[i];
      decay[i] = fast_exp2(peak[i] - exponent_base(top[i]));
      peak[i] = top[i], sum[i] *= decay[i];
    }
    logits.each([&](float& x, int, int column) {
      x = fast_exp2(x - exponent_base(peak[head_index(column)]));
      sum[head_index(column)] += x;
    });
    return __any_sync(~0u, shrinks);
  }
};

// Products this narrow would wait for one another on one accumulator, so they take turns on several.
DEVICE void score(const TopkParams& p, SharedMemory& shared, const Ring& ring, Scores& logits) {
  const Operand<kRows> q(&shared.q);
  Scores chains[kChains];
  shared.state.await_keys(ring);
#pragma unroll
  for (int step = 0; step < kDim / 16; ++step) {
    if (step < kChains) multiply_narrow<false, false>(chains[step], shared.tiles.keys(ring, step), q.channels(step));
    else multiply_narrow<true, false>(chains[step % kChains], shared.tiles.keys(ring, step), q.channels(step));
  }
  commit_products();
  const uint32_t live = shared.state.notes[ring.stage].live_word(warp_row() / 32) >> (warp_row() % 32 + lane_row(0));
  wait_products<0>();
#pragma unroll
  for (Scores& chain : chains) pin(chain);
  logits = chains[0];
#pragma unroll
  for (int i = 1; i < kChains; ++i) logits.each([&](float& x, int half, int column) { x += chains[i].values[column / 8][2 * half + column % 2]; });
  logits.each([&](float& x, int half, int) { x = live >> 8 * half & 1 ? __fmul_rn(x, p.attention.score_scale) : minus_infinity(); });
}

DEVICE void add_values(const Stage& stage, Spare& by_head, Scores& weights, Output& output) {
  weights.each([&](float& x, int half, int column) {
    by_head.at(column + lane_column(), warp_row() + lane_row(half)) = from_float<Element>(x);
  });
  fence_async_proxy();
  sync_named(kComputingBarrier, kWarpgroup);
#pragma unroll
  for (auto& panel : output) pin(panel);
  begin_products();
#pragma unroll
  for (int step = 0; step < kKeys / 16; ++step) {
#pragma unroll
    for (int panel = 0; panel < kLatentDim / 64; ++panel) {
      multiply_narrow<true, true>(output[panel], Operand<kKeys>(stage.panels).rows(4 * panel + step), Operand<kRows>(&by_head).channels(step));
    }
  }
  commit_products();
  wait_products<0>();
#pragma unroll
  for (auto& panel : output) pin(panel);
}

// Calls store(i, channel, value) for the lane's head i, in code without branches: a small batch finds it cold.
template <class Store>
DEVICE void each_output(const Work& work, Output& output, Store store) {
  const int rows_left = work.rows - lane_column();
#pragma unroll
  for (int panel = 0; panel < kLatentDim / 64; ++panel) {
    output[panel].each([&](float& x, int half, int column) {
      if (column < rows_left) store(head_index(column), 64 * panel + 8 * half, x);
    });
  }
}

DEVICE void store_results(const AttentionParams& p, const Work& work, const ColumnSoftmax& softmax, Output& output) {
  const int channel = warp_row() + lane_row(0);
  if (work.splits > 1) {
    float* rows[kLaneHeads];
#pragma unroll
    for (int i = 0; i < kLaneHeads; ++i) {
      rows[i] = PartialRows<kLatentDim>(p, work).at(work.split, lane_head(i)) + channel;
      // Four copies fill a sector, so L2 need not read it.
      store_if(channel < 4 && lane_head(i) < work.rows, rows[i] + kLatentDim + channel, __float_as_uint(softmax.peak[i]), __float_as_uint(softmax.sum[i]));
    }
    return each_output(work, output, [&](int i, int at, float x) { rows[i][at] = x; });
  }
  // Eight lanes hold the same heads, and each finishes one.
  const int own = lane_row(0) % kLaneHeads;
  Partial total = {softmax.peak[0], softmax.sum[0], {1.f}};  // the 1 becomes what a sink leaves
#pragma unroll
  for (int i = 1; i < kLaneHeads; ++i) total.peak = i == own ? softmax.peak[i] : total.peak, total.sum = i == own ? softmax.sum[i] : total.sum;
  const RowPlace place(p, work, min(lane_head(own), work.rows - 1));
  add_sink(p, place, total);
  if (channel < kLaneHeads && lane_head(own) < work.rows) *reinterpret_cast<float*>(place.in(p.lse)) = natural_lse(total.peak, total.sum);
  const float factor = total.weighted.x * normaliser(p, total.sum);

  char* const first = RowPlace(p, work, 0).in(p.out) + 2 * channel;
  uint16_t* rows[kLaneHeads];
  ByHead factors;
#pragma unroll
  for (int i = 0; i < kLaneHeads; ++i) {
    factors[i] = __shfl_sync(~0u, factor, 4 * i + thread_index() % 4);
    rows[i] = reinterpret_cast<uint16_t*>(first + lane_head(i) * p.out.head_stride);
  }
  each_output(work, output, [&](int i, int at, float x) { rows[i][at] = from_float<Element>(x * factors[i]); });
}

DEVICE void start_queries(const TopkParams& p, SharedMemory& shared, int ticket) {
  if (ticket < p.tickets) copy_queries(p.attention, topk_work(p, ticket), shared.q);
  commit_copies();
}

DEVICE void compute_ticket(const TopkParams& p, SharedMemory& shared, int ticket, Ring& ring) {
  Output output;
  ColumnSoftmax softmax;
#pragma unroll
  for (auto& panel : output) panel.clear();
  wait_copies<0>();
  fence_async_proxy();
  sync_named(kComputingBarrier, kWarpgroup);  // the queries have landed

  for (bool last = false; !last; ring.advance()) {
    Scores scores;
    ByHead decay;
    score(p, shared, ring, scores);
    last = uniform(shared.state.notes[ring.stage].last);
    if (softmax.absorb(shared, scores, decay)) {  // its barrier frees the RoPE panel
#pragma unroll
      for (auto& panel : output) panel.each([&](float& x, int, int column) { x *= decay[head_index(column)]; });
    }
    add_values(shared.tiles.stages[ring.stage], shared.tiles.spares[ring.spare()], scores, output);
    shared.state.released[ring.stage].arrive_if(true);
  }
  start_queries(p, shared, ticket + gridDim.x);
  reduce_heads(shared, softmax.sum, [](float a, float b) { return a + b; });
  store_results(p.attention, topk_work(p, ticket), softmax, output);
}

extern "C" __global__ void __launch_bounds__(THREADS, 1) topk_narrow(const __grid_constant__ TopkParams p) {
  SharedMemory& shared = dynamic_shared<SharedMemory>();
  if (thread_index() == 0) shared.state.init(kWarpgroup);
  __syncthreads();
  admit_next_kernel();

  constexpr bool kTradesRegisters = THREADS > 2 * kWarpgroup;
  if (warp_index() >= 4) {
    if constexpr (kTradesRegisters) lower_registers<128>();
    return KeyLoader(p, shared.tiles, shared.state).load_all();
  }
  if constexpr (kTradesRegisters) raise_registers<248>();
  Ring ring;
  start_queries(p, shared, blockIdx.x);
  for (int ticket = blockIdx.x; ticket < p.tickets; ticket += gridDim.x) compute_ticket(p, shared, ticket, ring);
}
