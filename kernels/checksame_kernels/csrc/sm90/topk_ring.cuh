// The ring of key tiles of Hopper's top-k kernels, and the loader that gathers keys into it.
#pragma once
#include "sm90/wgmma.cuh"
#include "topk/gather.cuh"

constexpr int kRows = ROWS, kKeys = 64, kStages = STAGES, kSpares = SPARES;
constexpr int kLoadingWarps = LOADING_WARPS, kWarpKeys = kKeys / kLoadingWarps;
constexpr bool kQueriesInRing = kRows == kKeys;  // a ticket's first step brings them
static_assert(kSpares == kStages || (kSpares == kStages - 1 && !kPacked));

// A step has a stage, for the 512 channels that are keys and values, and a spare panel. That holds the RoPE part,
// if keys have 576 channels, and then the softmax weights.
using Stage = Panels<kKeys, kLatentDim>;
using Spare = Panels<kKeys, 64>;

struct Ring : RingPlace<kStages> {
  RingPlace<kSpares> spares;

  DEVICE_MEMBER int spare() const { return kSpares == kStages ? stage : spares.stage; }
  DEVICE_MEMBER void advance() { RingPlace::advance(), spares.advance(); }
};

struct RingTiles {
  Stage stages[kStages];
  Spare spares[kSpares];

  // The last 64 channels of a step's keys.
  DEVICE_MEMBER Tile<kKeys, 64>& tail(const Ring& ring) {
    return kDim > kLatentDim ? spares[ring.spare()].panels[0] : stages[ring.stage].panels[Stage::kCount - 1];
  }

  // Describes 16 channels of the keys to the tensor cores.
  DEVICE_MEMBER uint64_t keys(const Ring& ring, int step) const {
    if (step < kLatentDim / 16) return Operand<kKeys>(&stages[ring.stage]).channels(step);
    return Operand<kKeys>(&spares[ring.spare()]).channels(step % 4);
  }
};

struct RingState {
  StepNotes<kKeys> notes[kStages];
  Barrier landed[kStages], released[kStages];
#if PACKED
  PackedKeys packed[kKeys / 8];
#endif

  // By one thread. A barrier must follow.
  DEVICE_MEMBER void init(int releasing_threads) {
#pragma unroll
    for (int stage = 0; stage < kStages; ++stage) {
      landed[stage].init(32 * kLoadingWarps * (kPacked ? 1 : 2));  // plain keys arrive apart from the notes
      released[stage].init(releasing_threads);
    }
  }

  DEVICE_MEMBER void await_free(const Ring& ring) const { released[ring.stage].wait(ring.parity ^ 1); }

  // Call before the tensor cores read the step's keys.
  DEVICE_MEMBER void await_keys(const Ring& ring) const {
    landed[ring.stage].wait(ring.parity);
    fence_async_proxy();
    begin_products();
  }
};

// Each of kLoadingWarps neighbouring warps runs one, for its share of each step's keys.
class KeyLoader {
  RingTiles& tiles;
  RingState& state;
  const int warp = warp_index() % kLoadingWarps;
  ListWalk<kKeys, kWarpKeys, kQueriesInRing> walk;
  ListStep step;  // the next to go into the ring
  Ring ring;

  // Copies the step's 16-bit rows. Calls between() before those channels that may have to wait for a spare panel.
  template <class Between>
  DEVICE_MEMBER void copy_plain(Between between) {
    const PlainKeys<kWarpKeys> keys(step);
    state.await_free(ring);
    keys.template copy<0, kDim / 64 - 1>(tiles.stages[ring.stage], warp * kWarpKeys);
    between();
    keys.template copy<kDim / 64 - 1, 1>(tiles.tail(ring), warp * kWarpKeys);
    state.landed[ring.stage].arrive_after_copies();
  }

#if PACKED
  static constexpr int kGroups = kWarpKeys / 8;

  DEVICE_MEMBER void copy_packed(const ListStep& of, int group) {
    if (of.exists && !of.queries) state.packed[warp * kGroups + group].copy(of, 8 * group);
    commit_copies();
  }

  DEVICE_MEMBER void copy_packed(const ListStep& of) {
#pragma unroll 1
    for (int group = 0; group < kGroups; ++group) copy_packed(of, group);
  }

  // A group of eight keys is copied a whole step before it is widened, so the ring need not wait for memory.
  DEVICE_MEMBER void fill_stage() {
    const ListStep coming = walk.next();
    if (step.queries) {
      copy_plain([] {});
      copy_packed(coming);
    } else {
      state.await_free(ring);
      state.notes[ring.stage].write<kWarpKeys>(step);
#pragma unroll 1
      for (int group = 0; group < kGroups; ++group) {
        const int index = warp * kGroups + group;
        wait_copies<kGroups - 1>();
        __syncwarp();
        state.packed[index].widen<3>(tiles.stages[ring.stage], tiles.tail(ring).elements, 8 * index);
        state.landed[ring.stage].arrive_if(group == kGroups - 1);
        __syncwarp();
        copy_packed(coming, group);
      }
    }
    step = coming;
  }
#else
  DEVICE_MEMBER void fill_stage() {
    const auto finish_step = [&] {
      state.notes[ring.stage].write<kWarpKeys>(step);
      state.landed[ring.stage].arrive_if(true);
      step = walk.next();
    };
    copy_plain([&] {
      if constexpr (kSpares == kStages) return;
      finish_step();
      Ring coming = ring;  // its stage comes free together with this step's spare panel
      coming.advance();
      state.await_free(coming);
    });
    if constexpr (kSpares == kStages) finish_step();
  }
#endif

 public:
  DEVICE_MEMBER KeyLoader(const TopkParams& p, RingTiles& tiles, RingState& state)
      : tiles(tiles), state(state), walk(p), step(walk.next()) {
#if PACKED
    if constexpr (!kQueriesInRing) copy_packed(step);
#endif
  }

  // Fills the ring's next stage, once that is free. Returns false if the block has no more steps.
  DEVICE_MEMBER bool load() {
    if (!step.exists) return false;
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
