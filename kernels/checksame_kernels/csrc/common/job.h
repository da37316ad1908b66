// What the planner is asked and what it answers. Mirrored in planner.py.
#pragma once
#include <stdint.h>

// Nanoseconds. A step is one tile of rows against `keys` keys.
struct Costs {
  double launch;            // to start the kernel
  double step;              // for a block that has the device to itself
  double step_shared;       // the whole device's time for a step whose keys are in L2
  double step_memory;       // the device memory's time for a step's bytes
  double item;              // to start and finish a work item
  double split;             // to publish a partial result
  double merge;             // to merge at all, and beyond that:
  double merge_split;       // for each split of the tile that has most
  double merge_tile_row;    // for each partial row of the tile that has most, where one block merges a tile
  double merge_spread_row;  // for each partial row of the batch, where all blocks share them
};

enum Order : int32_t {
  kLongestFirst,  // blocks take the items in order
  kBlended,       // the same, in an order that suits a kernel bound by its products
  kDealt,         // worker i starts with item i and follows `next`
};

struct Job {
  const int32_t *qo_indptr, *kv_indptr, *kv_lens;
  int32_t requests, group, kv_heads, causal, window_left, page_words;
  int32_t rows, keys;  // the kernel's tile
  int32_t one_query;   // a tile must not span two queries
  int32_t workers;     // tiles that run at once
  int32_t multiprocessors;
  Order order;
  int32_t splits;  // forced for every tile; 0 leaves it to the cost model
  int32_t batch_invariant;
  int64_t max_partial_rows, max_words;  // the cost model splits no further than these allow
  Costs costs;
};

struct Summary {
  int64_t items, partial_rows, pages_offset, words;
  double nanoseconds;
};

inline int ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
