// MLA's shared memory, and the loaders that keep its ring full.
#pragma once
#include "sm90/boxes.cuh"
#include "sm90/wgmma.cuh"

constexpr int kRows = 64, kKeys = 64, kLatentDim = 512, kStages = 3, kSummingWarps = 8;
constexpr int kPanels = 9, kThirds = 3;    // a stage lands in thirds, so the product can start on the first
constexpr bool kBulkCopies = BULK_COPIES;  // else a copy_async for each chunk of keys, which serves any page size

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

DEVICE int first_item(const AttentionParams& p) { return blockIdx.x < plan_header(p).items ? blockIdx.x : -1; }

// Among the summing threads, from the second warpgroup's first.
DEVICE int loading_thread() { return thread_index() % (2 * kWarpgroup); }
DEVICE int panel_channel(int panel) { return panel ? 64 * (panel - 1) : 0; }

// Tells each third's barrier to wait for bulk copies of so many rows.
DEVICE void expect_rows(Barrier* landed, int rows) {
#pragma unroll
  for (int third = 0; third < kThirds; ++third) {
    if (loading_thread() == 0) landed[third].arrive_expecting(kPanels / kThirds * rows * 128);
    else landed[third].arrive_if(!kBulkCopies);
  }
  __syncwarp();
}

// A step's keys by bulk copies. A warp issues them one by one, so each box of keys has its own.
class BoxCopier {
  Box box;

  static DEVICE_MEMBER int own_row(const HopperParams& h) { return loading_thread() / 32 << h.log2_box_keys; }

 public:
  static constexpr int kArrivals = 1;

  static DEVICE_MEMBER bool has_share(const HopperParams& h) { return uniform(own_row(h)) < kKeys; }

  DEVICE_MEMBER void look_up(const HopperParams& h, const WorkItem& item, int first_key) {
    box = key_box(h, {item, 0}, first_key + own_row(h));
  }

  DEVICE_MEMBER void copy(const HopperParams& h, Stage& stage, Barrier* landed) const {
    const Box agreed = {uniform(box.row), uniform(box.shift), 0, uniform(box.page)};
    const int row = uniform(own_row(h));
    expect_rows(landed, kKeys);
#pragma unroll 1
    for (int panel = 0; panel < kPanels; ++panel) {
      void* target = stage.panels[panel].elements + 64 * row;
      if (elect_lane()) copy_box(target, panel ? h.k : h.v, panel_channel(panel), agreed, landed[panel / kThirds]);
    }
  }
};

// A step's keys chunk by chunk. Eight neighbouring threads copy one panel's row at a time.
class ChunkCopier {
  static constexpr int kRowsAtOnce = 32 * kSummingWarps / 8, kTurns = kKeys / kRowsAtOnce;
  int pages[kTurns], slots[kTurns];  // a slot of -1 is past the item's end

 public:
  static constexpr int kArrivals = 32 * kSummingWarps;

  static DEVICE_MEMBER bool has_share(const HopperParams&) { return true; }

  DEVICE_MEMBER void look_up(const HopperParams& h, const WorkItem& item, int first_key) {
    const Divisor& page_size = h.attention.paging.page_size;
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const int key = first_key + loading_thread() / 8 + turn * kRowsAtOnce, nth = quotient(key, page_size);
      pages[turn] = load_if(key < item.key_end, h.attention.plan + item.page_offset + nth);
      slots[turn] = key < item.key_end ? key - nth * page_size.value : -1;
    }
  }

  DEVICE_MEMBER void copy(const HopperParams& h, Stage& stage, Barrier* landed) const {
    const int row = loading_thread() / 8, chunk = loading_thread() % 8;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        const char* key = slot_address(panel ? h.attention.k : h.attention.v, pages[turn], slots[turn], 0);
        copy_async(stage.panels[panel].chunk(row + turn * kRowsAtOnce, chunk),
                   key + 2 * panel_channel(panel) + 16 * chunk, slots[turn] >= 0);
      }
      if ((panel + 1) % (kPanels / kThirds) == 0) landed[panel / kThirds].arrive_after_copies();
    }
  }
};

#if BULK_COPIES
using KeyCopier = BoxCopier;
#else
using KeyCopier = ChunkCopier;
#endif

// Every summing warp runs one, a whole ring ahead of the products. An item without keys gets one step of zeros.
class Loader {
  static constexpr int kQueries = -1;
  int item, key = kQueries;  // of the next load
  KeyCopier keys;

  DEVICE_MEMBER static void copy_queries(const HopperParams& h, const WorkItem& work, Stage& stage, Barrier* landed) {
    const RowPlace place(h.attention, {work, 0}, 0);
    const int head = uniform(place.head), token = uniform(place.token);
    expect_rows(landed, h.block_rows);
    if (uniform(loading_thread() / 32) != 0) return;
#pragma unroll 1
    for (int panel = 0; panel < kPanels; ++panel) {
      const TensorMap& map = panel ? h.q : h.q_pe;
      if (elect_lane()) copy_query_box(&stage.panels[panel], map, panel_channel(panel), head, token, landed[panel / kThirds]);
    }
  }

 public:
  DEVICE_MEMBER Loader(const HopperParams& h, int first_item) : item(KeyCopier::has_share(h) ? first_item : -1) {}

  DEVICE_MEMBER bool has_load() const { return item >= 0; }

  // Also does the look-ups for the next load, which need no free stage.
  DEVICE_MEMBER void load(const HopperParams& h, SharedMemory& shared, int stage) {
    const WorkItem work = plan_items(h.attention)[item];
    if (key == kQueries) {
      copy_queries(h, work, shared.stages[stage], shared.landed[stage]);
      key = uniform(work.key_begin);
    } else {
      keys.copy(h, shared.stages[stage], shared.landed[stage]);
      key += kKeys;
      if (key >= uniform(work.key_end)) {
        item = uniform(work.next), key = kQueries;
        prefetch_line(plan_items(h.attention) + max(item, 0));
        return;
      }
    }
    keys.look_up(h, work, key);
  }
};
