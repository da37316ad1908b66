// The ring of key tiles of Hopper's top-k kernels, and the loader that gathers keys into it.
#pragma once
#include "sm90/wgmma.cuh"
#include "topk/gather.cuh"

constexpr int kRows = ROWS, kKeys = 64, kStages = STAGES;
constexpr int kLoadingWarps = LOADING_WARPS, kWarpKeys = kKeys / kLoadingWarps;
// Plain keys land in parts of so many panels, so that the scores can start on the first.
constexpr int kPartPanels = PART_PANELS, kParts = (kDim / 64 + kPartPanels - 1) / kPartPanels;

// A step's keys. The first eight panels are also its values. The ninth holds the RoPE part, if keys have 576
// channels, and then the softmax weights.
using Stage = Panels<kKeys, kLatentDim + 64>;
constexpr int kWeightsPanel = kLatentDim / 64;

using Ring = RingPlace<kStages>;

struct RingState {
  StepNotes<kKeys> notes[kStages];
  Barrier landed[kStages][kParts], released[kStages];
#if PACKED
  PackedKeys packed[kKeys / 8];
  PackedRow zeros;  // stands in for the keys that are not listed
  Barrier copied[kKeys / 8];
#endif

  // A barrier must follow.
  DEVICE_MEMBER void init(int releasing_threads) {
    if (thread_index() == 0) {
#pragma unroll
      for (int stage = 0; stage < kStages; ++stage) {
#pragma unroll
        for (int part = 0; part < kParts; ++part) landed[stage][part].init(32 * kLoadingWarps * (kPacked || part ? 1 : 2));
        released[stage].init(releasing_threads);
      }
#if PACKED
#pragma unroll
      for (Barrier& group : copied) group.init(1);
      publish_barriers();
#endif
    }
#if PACKED
    if (thread_index() < sizeof(zeros) / 16) zeros[thread_index()] = {};
#endif
  }

  // Call before the tensor cores read the channels of `step`, a product's 16, and for all steps in order.
  DEVICE_MEMBER void await_keys(const Ring& ring, int step) const {
    if (step % (4 * kPartPanels)) return;
    landed[ring.stage][step / (4 * kPartPanels)].wait(ring.parity);
    fence_async_proxy();
    begin_products();
  }
};

// Each of kLoadingWarps neighbouring warps runs one, for its share of each step's keys.
class KeyLoader {
  const TopkParams& p;
  Stage* const stages;
  RingState& state;
  const int warp = warp_index() % kLoadingWarps;
  ListWalk<kKeys, kWarpKeys> walk;
  ListStep step;  // the next to go into the ring
  Ring ring;

#if PACKED
  static constexpr int kGroups = kWarpKeys / 8;
  int copies_parity = 0;

  // Starts to copy a group of eight keys, a TMA bulk copy for each.
  DEVICE_MEMBER void copy(const ListStep& of, int group) {
    PackedKeys& packed = state.packed[warp * kGroups + group];
    if (of.list >= 0) {
#if BULK
      Barrier& copied = state.copied[warp * kGroups + group];
      const ListedKey key(p, of, 8 * group + thread_index() % 8);
      const uint32_t live = __ballot_sync(~0u, key.live()) & 0xff;
      const int64_t own = reinterpret_cast<int64_t>(key.in(key.lists.rows));
      int64_t sources[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) sources[i] = __shfl_sync(~0u, own, i);
      if (elect_lane()) {
        copied.arrive_expecting(__popc(live) * kRowBytes);
#pragma unroll
        for (int i = 0; i < 8; ++i) copy_bytes_if(live >> i & 1, packed.rows[i], reinterpret_cast<const char*>(sources[i]), kRowBytes, copied);
      }
#else
      packed.copy_rows(p, of, 8 * group);
#endif
      packed.copy_scales(p, of, 8 * group);
    }
    commit_copies();
  }

  // A group is copied a whole step before it is widened, so the ring need not wait for memory.
  DEVICE_MEMBER void fill_stage() {
    const ListStep coming = walk.next();
    state.released[ring.stage].wait(ring.parity ^ 1);
    const uint32_t live = state.notes[ring.stage].write<kWarpKeys>(step);
#pragma unroll 1
    for (int group = 0; group < kGroups; ++group) {
      const int index = warp * kGroups + group, key = thread_index() % 8;
      if (BULK) state.copied[index].wait(copies_parity);
      wait_copies<kGroups - 1>();
      __syncwarp();
      widen_key<WIDEN_AHEAD>(live >> (8 * group + key) & 1 ? state.packed[index].rows[key] : state.zeros, stages[ring.stage], 8 * index + key);
      state.landed[ring.stage][0].arrive_if(group == kGroups - 1);
      __syncwarp();
      copy(coming, group);
    }
    step = coming, copies_parity ^= 1;
  }
#else
  DEVICE_MEMBER void fill_stage() {
    const PlainKeys<kWarpKeys> keys(p, step);
    state.released[ring.stage].wait(ring.parity ^ 1);
#pragma unroll
    for (int panel = 0; panel < kDim / 64; ++panel) {
      keys.copy(stages[ring.stage], warp * kWarpKeys, panel);
      if ((panel + 1) % kPartPanels == 0 || panel == kDim / 64 - 1) state.landed[ring.stage][panel / kPartPanels].arrive_after_copies();
    }
    state.notes[ring.stage].write<kWarpKeys>(step);
    state.landed[ring.stage][0].arrive_if(true);
    step = walk.next();
  }
#endif

 public:
  DEVICE_MEMBER KeyLoader(const TopkParams& p, Stage* stages, RingState& state)
      : p(p), stages(stages), state(state), walk(p), step(walk.next()) {
#if PACKED
#pragma unroll 1
    for (int group = 0; group < kGroups; ++group) copy(step, group);
#endif
  }

  // Fills the ring's next stage, once that is free. Returns false if the block has no more steps.
  DEVICE_MEMBER bool load() {
    if (step.list < 0) return false;
    fill_stage();
    ring.advance();
    return true;
  }

  // A thread must not end with copies in flight.
  DEVICE_MEMBER void finish() const {
    commit_copies();
    wait_copies<0>();
  }

  DEVICE_MEMBER void load_all() {
    while (load()) {}
    finish();
  }
};
