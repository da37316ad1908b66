// The plan: the schedule that the host's planner writes and the attention kernels read from device memory.
//
// It is one buffer of 32-bit words:
//   [PlanHeader][WorkItem x items][split counters][step lists][mask section][page list]
// Its parts refer to each other by offsets in words. So a kernel takes one pointer, and a launch that a CUDA graph
// has captured serves any later plan. Only plans with general masks have step lists and a mask section.
#pragma once
#include <stdint.h>

struct alignas(16) PlanHeader {
  int32_t items;
  int32_t split_items;  // how many of the items hold only a part of their tile's keys (split-KV)
  uint32_t ticket;      // the atomic work counter of persistent kernels; zero between launches
  int32_t masks_offset;
};

// A tile of query rows against a range of keys; it is run once for each KV head.
// The query heads of a KV head are packed into the rows: row = query * group + (head within the group).
struct alignas(16) WorkItem {
  int32_t first_token;  // the request's first row in q
  int32_t diagonal;     // keys - queries: query j is at position diagonal + j
  int32_t first_row, rows;
  int32_t key_begin, key_end;  // every key in this range is loaded
  int32_t page_offset;         // of the request's first page
  union {
    int32_t next;          // static schedule (sm90 MLA): this block's next item, or -1
    int32_t steps_offset;  // general masks: of [count][SparseStep x count], which follow the range; or -1
  };
  int32_t split, splits;   // this is part `split` of `splits`
  int32_t first_partial;   // the tile's first row of partial results, before scaling by KV heads
  int32_t counter_offset;  // of the tile's split counters, one for each KV head; zero between launches
};

// A key tile of which the item's rows see only some keys. The others are not loaded: their page may be freed.
struct SparseStep {
  int32_t first_key;
  uint32_t live[4];  // bit i: some row sees the key first_key + i
};

// The mask section is [MaskHeader][QueryMask x tokens][ALiBi slopes][custom masks]. Its offsets count from its
// own start, and 0 means absent.
struct MaskHeader {
  int32_t has_tree, slopes_offset;
};

// The keys that one query sees: an interval, narrowed by the tree and by the custom mask.
struct alignas(8) QueryMask {
  int32_t first, last;  // causality, windows, chunks and spans; both ends included, and empty if first > last
  // The query's subtree takes the places [tree_place, tree_place + tree_size) in a pre-order walk of the tree.
  int32_t tree_place, tree_size;
  int32_t tree_parent;
  int32_t bits_offset;  // of its row of the custom mask: one bit for each key, low bit first
};
