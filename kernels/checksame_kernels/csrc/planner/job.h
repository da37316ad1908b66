// The planner's inputs and results. planning/structs.py declares the same structs, and the build checks them.
#pragma once
#include <stdint.h>

// The cost model's times, in nanoseconds. A step is one tile of query rows against one tile of keys.
struct Costs {
  double launch;            // to start the kernel
  double step;              // for a block that has the device to itself
  double step_shared;       // the whole device's time for a step whose keys are in L2
  double step_memory;       // the device memory's time for a step's bytes
  double item;              // to start and finish a work item
  double split;             // to store a partial result
  double merge;             // to merge at all, and beyond that:
  double merge_split;       // for each split of the tile that has most
  double merge_tile_row;    // for each partial row of the tile that has most, where one block merges a tile
  double merge_spread_row;  // for each partial row of the batch, where all blocks share them
};

// How work items are ordered; see ordering.h.
enum Order : int32_t {
  kLongestFirst,  // blocks take the items in order
  kBlended,       // the same, with memory-bound items spread among compute-bound ones
  kDealt,         // a static schedule: block i starts with item i and follows `next`
};

struct Job {
  const int32_t *qo_indptr, *kv_indptr, *kv_lens;
  const int32_t* masks;  // the mask section, or null; it replaces `causal` and `window_left`
  int32_t mask_words;
  int32_t requests, group, kv_heads, causal, window_left;
  int32_t page_words;  // of an entry of the page list: 1 for an index, 2 for an address
  int32_t rows, keys;  // the kernel's tile
  int32_t one_query;   // a tile must not span two queries
  int32_t workers;     // blocks that run at once
  int32_t multiprocessors;
  Order order;
  int32_t splits;  // forced for every tile; 0 leaves it to the cost model
  int32_t batch_invariant;
  int32_t with_estimate;
  int64_t max_partial_rows, max_words;  // the cost model splits no further than these allow
  Costs costs;
};

// Offsets and sizes count words.
struct Summary {
  int64_t items, partial_rows, steps_offset, masks_offset, pages_offset, words;
  double nanoseconds;
};

// The arguments of `plan` that go into the mask section. Absent arrays are null.
struct MaskJob {
  const int32_t *qo_indptr, *kv_lens, *spans, *tree_parents;
  const uint8_t* custom_mask;
  const float* alibi_slopes;
  int32_t requests, q_heads, causal, window_left, window_right, chunk_size, spans_per_request, clamp_spans;
};

inline int ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
