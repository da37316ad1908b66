// MLA's shared memory, and the loaders that keep its ring full.
#pragma once
#include "sm90/boxes.cuh"
#include "sm90/wgmma.cuh"

constexpr int kRows = 64, kKeys = 64, kLatentDim = 512, kValueWarps = 8;
constexpr bool kFp8 = FP8_PRODUCTS;        // queries and cache are e4m3
constexpr bool kBulkCopies = BULK_COPIES;  // TMA; else cp.async, which serves any page size
constexpr bool kHasProducer = kFp8;        // there are registers for a warpgroup that only loads; else the value warps do
constexpr int kLoadingWarps = kHasProducer ? 4 : kValueWarps;
constexpr int kStages = kFp8 ? 5 : 3, kPanels = kFp8 ? 5 : 9;
constexpr int kParts = kFp8 ? 1 : 3, kPartPanels = kPanels / kParts;  // a stage lands in parts, so the product can start on the first
constexpr int kSharedQueryPanels = kFp8 ? 2 : 1;

// Holds a step's keys, or before an item's first step its queries. Panel 0 is the RoPE part, which gives way to
// the softmax weights once the scores are done; the others are the latent part, which is also the values.
using Stage = Panels<kKeys, 64 * kPanels>;

using Ring = RingPlace<kStages>;
using Scores = Accumulator<kKeys>;

struct SharedMemory {
  Stage stages[kStages];
  Panels<kRows, 64 * kSharedQueryPanels> q;  // what the score warpgroup has no registers for
#if !FP8_PRODUCTS
  UnswizzledOperand q_first;  // the one step of the latent queries for which there is no register
#endif
  // What to multiply each row of the output by, before a stage's values are added. The entry after an item's
  // last, which belongs to the next queries, holds the factors that normalise it.
  float factors[kStages][kRows];
  Barrier landed[kStages][kParts], scored[kStages], released[kStages];
};
static_assert(sizeof(SharedMemory) <= SHARED_BYTES);

// The score warpgroup copies panels of queries out of their stage.
DEVICE void share_queries(SharedMemory& shared, const void* panels) {
#pragma unroll 4
  for (int i = 0; i < 4 * kSharedQueryPanels; ++i) {
    const int chunk = thread_index() + i * kWarpgroup;
    reinterpret_cast<uint4*>(&shared.q)[chunk] = static_cast<const uint4*>(panels)[chunk];
  }
}

DEVICE int first_item(const AttentionParams& p) { return blockIdx.x < plan_header(p).items ? blockIdx.x : -1; }

DEVICE int loading_thread() { return thread_index() % (32 * kLoadingWarps); }
DEVICE int panel_channel(int panel) { return panel ? 64 * (panel - 1) : 0; }

// Tells each part's barrier to wait for bulk copies of so many rows.
DEVICE void expect_rows(Barrier* landed, int rows) {
#pragma unroll
  for (int part = 0; part < kParts; ++part) landed[part].arrive_expecting(kPartPanels * rows * 128);
}

// A step's keys by bulk copies. A warp issues them one by one, so each box of keys has its own.
class BoxCopier {
  Box box;

 public:
  static constexpr int kArrivals = 1;

  static DEVICE_MEMBER bool has_share(const HopperParams& h, int warp) { return warp << h.log2_box_keys < kKeys; }

  DEVICE_MEMBER void look_up(const HopperParams& h, const WorkItem& item, int first_key, int warp) {
    box = key_box(h, {item, 0}, first_key + (warp << h.log2_box_keys));
  }

  DEVICE_MEMBER void copy(const HopperParams& h, Stage& stage, Barrier* landed, int warp) const {
    const Box agreed = {uniform(box.row), uniform(box.shift), 0, uniform(box.page)};
    if (elect_lane()) {  // one election and no loop: a slow issue delays this warp's next product, at a cost of 15%
      if (warp == 0) expect_rows(landed, kKeys);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        void* target = stage.panels[panel].elements + (64 * warp << h.log2_box_keys);
        copy_box(target, panel ? h.k : h.v, panel_channel(panel), agreed, landed[panel / kPartPanels]);
      }
    }
  }
};

// A step's keys chunk by chunk. Eight neighbouring threads copy one panel's row at a time.
class ChunkCopier {
  static constexpr int kRowsAtOnce = 32 * kLoadingWarps / 8, kTurns = kKeys / kRowsAtOnce;
  int pages[kTurns], slots[kTurns];  // a slot of -1 is past the item's end

 public:
  static constexpr int kArrivals = 32 * kLoadingWarps;

  static DEVICE_MEMBER bool has_share(const HopperParams&, int) { return true; }

  DEVICE_MEMBER void look_up(const HopperParams& h, const WorkItem& item, int first_key, int) {
    const Divisor& page_size = h.attention.paging.page_size;
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int key = first_key + loading_thread() / 8 + turn * kRowsAtOnce, nth = quotient(key, page_size);
      pages[turn] = load_if(key < item.key_end, h.attention.plan + item.page_offset + nth);
      slots[turn] = key < item.key_end ? key - nth * page_size.value : -1;
    }
  }

  DEVICE_MEMBER void copy(const HopperParams& h, Stage& stage, Barrier* landed, int) const {
    const int row = loading_thread() / 8, chunk = loading_thread() % 8;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        const char* key = slot_address(panel ? h.attention.k : h.attention.v, pages[turn], slots[turn], 0);
        copy_async(stage.panels[panel].chunk(row + turn * kRowsAtOnce, chunk),
                   key + 2 * panel_channel(panel) + 16 * chunk, slots[turn] >= 0 && !(kFp8 && panel == 0 && chunk >= 4));
      }
      if ((panel + 1) % kPartPanels == 0) landed[panel / kPartPanels].arrive_after_copies();
    }
  }
};

#if BULK_COPIES
using KeyCopier = BoxCopier;
#else
using KeyCopier = ChunkCopier;
#endif

// Each loading warp that has a share runs one, a whole ring ahead of the products. `warp` counts as loading_thread
// does. An item without keys gets one step of zeros.
class Loader {
  static constexpr int kQueries = -1;
  int item, key = kQueries;  // what `prepare` takes up next
  enum { kNothing, kQueryBox, kKeyStep } prepared;
  KeyCopier keys;

  DEVICE_MEMBER void copy_queries(const HopperParams& h, Stage& stage, Barrier* landed, int warp) const {
    const RowPlace place(h.attention, {plan_items(h.attention)[item], 0}, 0);
    const int head = uniform(place.head), token = uniform(place.token);
    if (elect_lane() && warp == 0) {
      expect_rows(landed, h.block_rows);
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        copy_query_box(&stage.panels[panel], panel ? h.q : h.q_pe, panel_channel(panel), head, token, landed[panel / kPartPanels]);
      }
    } else if (!kBulkCopies) {
      for (int part = 0; part < kParts; ++part) landed[part].arrive_if(true);
    }
  }

 public:
  DEVICE_MEMBER explicit Loader(int first_item) : item(first_item) {}

  DEVICE_MEMBER bool has_load() const { return prepared != kNothing; }

  // Does the look-ups for the next load, which need no free stage.
  DEVICE_MEMBER void prepare(const HopperParams& h, int warp) {
    prepared = item < 0 ? kNothing : key == kQueries ? kQueryBox : kKeyStep;
    if (prepared == kNothing) return;
    const WorkItem& work = plan_items(h.attention)[item];
    if (prepared == kQueryBox) {
      key = uniform(work.key_begin);
      return;
    }
    keys.look_up(h, work, key, warp);
    key += kKeys;
    if (key >= uniform(work.key_end)) item = uniform(work.next), key = kQueries;
  }

  DEVICE_MEMBER void load(const HopperParams& h, SharedMemory& shared, int stage, int warp) const {
    if (prepared == kQueryBox) copy_queries(h, shared.stages[stage], shared.landed[stage], warp);
    else keys.copy(h, shared.stages[stage], shared.landed[stage], warp);
    __syncwarp();
  }
};
