// The plan: what the host's planner writes and the attention kernels read.
//
// One buffer of 32-bit words holds [PlanHeader][WorkItem x items][counters][page list]. Items name counters and
// pages by their offset in it, so a kernel takes one pointer, and a captured launch serves any later plan.
#pragma once
#include <stdint.h>

struct alignas(16) PlanHeader {
  int32_t items;
  int32_t split_items;  // how many of the items hold only a part of their tile's keys
  uint32_t ticket;      // hands out work in persistent kernels; zero between launches
};

// A tile of query rows against a range of keys; it is run once for each KV head.
// A request's rows are packed: row = query * group + (head within the group).
struct alignas(16) WorkItem {
  int32_t first_token;  // the request's first row in q
  int32_t diagonal;     // keys - queries: query j is at position diagonal + j
  int32_t first_row, rows;
  int32_t key_begin, key_end;
  int32_t page_offset;  // of the request's first page, in words
  int32_t next;         // where the planner deals out the work: this worker's next item, or -1
  int32_t split, splits;   // this is part `split` of `splits`
  int32_t first_partial;   // the tile's first row of partial results, before scaling by KV heads
  int32_t counter_offset;  // of the tile's arrival counters, one for each KV head; zero between launches
};
