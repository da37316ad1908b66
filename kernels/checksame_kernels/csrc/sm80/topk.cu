// Top-k MLA on mma.sync. A block runs one ticket: 16 heads of a token against a part of its lists.
#include "sm80/results.cuh"
#include "topk/gather.cuh"

constexpr int kGatheredKeys = kKeys / kWarps;  // by each warp

struct TopkMemory {
  SharedMemory tiles;
  StepNotes<kKeys> notes[2];
};
static_assert(sizeof(TopkMemory) <= SHARED_BYTES);

// One step's keys are copied while the last step's are in use. Plain keys take the two stages by turns; packed
// ones land in the second and are widened into the first.
class KeyGatherer {
  Operands* const stages;
  const int warp = threadIdx.x / 32;

  DEVICE_MEMBER PackedKeys& packed() const { return reinterpret_cast<PackedKeys*>(stages + 1)[warp]; }

 public:
  DEVICE_MEMBER explicit KeyGatherer(SharedMemory& shared) : stages(shared.loop.ring.stages) {}

  DEVICE_MEMBER void copy(const ListStep& step, int parity) const {
    if constexpr (kPacked) packed().copy(step, 0);
    else PlainKeys<kGatheredKeys>(step).copy<0, kDim / 64>(stages[parity].k, warp * kGatheredKeys);
    commit_copies();
  }

  // A barrier must follow.
  DEVICE_MEMBER Tile<kKeys, kQkDim>& await(int parity) const {
    wait_copies<0>();
    if constexpr (!kPacked) return stages[parity].k;
    __syncthreads();  // the last step's keys are no longer in use
    packed().widen<2>(stages[0].k, stages[0].k.chunk(0, kCodes / 8), warp * kGatheredKeys);
    return stages[0].k;
  }
};

extern "C" __global__ void __launch_bounds__(kThreads) topk(const __grid_constant__ TopkParams p) {
  auto& [shared, notes] = dynamic_shared<TopkMemory>();
  const Work work = topk_work(p, blockIdx.x);
  const WarpPlace warp;
  const KeyGatherer gatherer(shared);
  Output output;
  OnlineSoftmax softmax;
  output.clear();

  copy_queries(p.attention, work, shared.loop.q);
  ListWalk<kKeys, kGatheredKeys> walk(p);
  ListStep step = walk.next();
  gatherer.copy(step, 0);
  for (int parity = 0; step.exists; parity ^= 1) {
    auto& keys = gatherer.await(parity);
    notes[parity].write<kGatheredKeys>(step);
    __syncthreads();
    step = walk.next();
    if (step.exists) gatherer.copy(step, parity ^ 1);

    Scores scores;
    float decay[2];
    multiply_keys(scores, shared.loop.q, keys, warp);
    const uint32_t live = notes[parity].live_word(0) >> (warp.key + lane_column());
    scores.each([&](float& x, int, int column) {
      x = live >> column & 1 ? __fmul_rn(x, p.attention.score_scale) : minus_infinity();
    });
    softmax.absorb(scores, 1.f, decay);
    output.scale_rows(decay);
    multiply_values(output, scores, keys, warp);
  }
  store_results(p.attention, work, shared, output, softmax);
}
