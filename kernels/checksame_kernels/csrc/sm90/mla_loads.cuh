// MLA's shared memory, and the loader that keeps its ring full.
#pragma once
#include "sm90/boxes.cuh"
#include "sm90/wgmma.cuh"

constexpr int kCluster = CLUSTER;  // blocks that take different rows of a tile, and share each load of its keys
constexpr int kRows = 64, kKeys = 64, kLatentDim = 512, kStages = 3;
constexpr int kPanels = 9, kThirds = 3;  // a stage lands in thirds, so the product can start on the first
constexpr int kPrefetchSteps = PREFETCH_STEPS;

// Holds a step's keys, or before an item's first step its queries. Panel 0 is the RoPE part, which gives way to
// the softmax weights once the scores are done; the others are the latent part, which is also the values.
using Stage = Panels<kKeys, 64 * kPanels>;

struct SharedMemory {
  Stage stages[kStages];
  Panels<kRows, 64> q_pe;
  Sliver q_first;  // the one step of the latent queries for which there is no register
  // What to multiply each row of the output by, before a stage's values are added. The entry after an item's
  // last, which belongs to the next queries, holds the factors that normalise it.
  float factors[kStages][kRows];
  Barrier landed[kStages][kThirds], scored[kStages], released[kStages];
};
static_assert(sizeof(SharedMemory) <= SHARED_BYTES);

DEVICE int block_rank() { return kCluster == 1 ? 0 : cluster_rank(); }

DEVICE int first_item(const AttentionParams& p) {
  const int worker = blockIdx.x / kCluster;
  return worker < plan_header(p).items ? worker : -1;
}

// Run by one warp, a whole ring ahead of the products. An item without keys gets one step of zeros.
class Loader {
  static constexpr int kQueries = -1;
  int item, key = kQueries;  // what `prepare` takes up next
  enum { kNothing, kQueryBox, kKeyBoxes } prepared;
  Box own;  // lane i has a step's box i; for queries, `head` and `page` are the head and the token

  static DEVICE_MEMBER Box own_box(const HopperParams& h, const WorkItem& item, int first_key) {
    return key_box(h, {item, 0}, first_key + (thread_index() << h.log2_box_keys) % kKeys);
  }

  // Calls f(panel, row, map, channel, box) from one lane. The cluster's blocks take panels in turn.
  template <class F>
  static DEVICE_MEMBER void for_each_copy(const HopperParams& h, const Box& own, F f) {
#pragma unroll 1
    for (int row = 0; row < kKeys; row += 1 << h.log2_box_keys) {
      const auto from_lane = [&](int x) { return __shfl_sync(~0u, x, row >> h.log2_box_keys); };
      const Box box = {from_lane(own.row), from_lane(own.shift), 0, from_lane(own.page)};
#pragma unroll 1
      for (int panel = block_rank(); panel < kPanels; panel += kCluster) {
        if (elect_lane()) f(panel, row, panel ? h.k : h.v, panel ? 64 * (panel - 1) : 0, box);
      }
    }
  }

 public:
  DEVICE_MEMBER explicit Loader(int first_item) : item(first_item) {}

  DEVICE_MEMBER bool has_load() const { return prepared != kNothing; }

  // Does the look-ups for the next load, which need no free stage.
  DEVICE_MEMBER void prepare(const HopperParams& h) {
    prepared = item < 0 ? kNothing : key == kQueries ? kQueryBox : kKeyBoxes;
    if (prepared == kNothing) return;
    const WorkItem& work = plan_items(h.attention)[item];
    if (prepared == kQueryBox) {
      const RowPlace place(h.attention, {work, 0}, block_rank() * h.block_rows);
      own = {0, 0, place.head, place.token};
      key = uniform(work.key_begin);
      return;
    }
    own = own_box(h, work, key);
    const int key_end = uniform(work.key_end);
    // Only one stage is free for a load, too little to cover the device memory's latency; so L2 is filled ahead.
    if (kPrefetchSteps > 0 && key + kPrefetchSteps * kKeys < key_end) {
      for_each_copy(h, own_box(h, work, key + kPrefetchSteps * kKeys),
                    [](int, int, const TensorMap& map, int channel, const Box& box) { prefetch_box(map, channel, box); });
    }
    key += kKeys;
    if (key >= key_end) item = uniform(work.next), key = kQueries;
  }

  DEVICE_MEMBER void load(const HopperParams& h, SharedMemory& shared, int stage) const {
    const int rows = prepared == kQueryBox ? h.block_rows : kKeys;
    Barrier* landed = shared.landed[stage];
    auto* panels = shared.stages[stage].panels;
    if (elect_lane()) {
      for (int third = 0; third < kThirds; ++third) landed[third].arrive_expecting(kPanels / kThirds * rows * 128);
    }
    if (prepared == kKeyBoxes) {
      for_each_copy(h, own, [&](int panel, int row, const TensorMap& map, int channel, const Box& box) {
        copy_box<kCluster>(panels[panel].elements + 64 * row, map, channel, box, landed[panel / kThirds]);
      });
      return;
    }
    const int head = uniform(own.head), token = uniform(own.page);
#pragma unroll 1
    for (int panel = 0; panel < kPanels; ++panel) {
      const int channel = panel ? 64 * (panel - 1) : 0;
      if (elect_lane()) copy_query_box(&panels[panel], panel ? h.q : h.q_pe, channel, head, token, landed[panel / kThirds]);
    }
  }
};
