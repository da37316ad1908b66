// Finds a ticket's work, and walks along its lists of slots.
#pragma once
#include "common/work.cuh"
#include "topk/params.h"

// A tile of one token's heads. Only the fields that locate queries and results are set.
DEVICE Work topk_work(const TopkParams& p, int token, int head_tile, int split) {
  const int heads = p.attention.group.value;
  Work work = {};
  work.first_token = token, work.first_row = head_tile * p.tile_rows, work.rows = min(p.tile_rows, heads - work.first_row);
  work.split = split, work.splits = p.splits.value, work.first_partial = (token * heads + work.first_row) * work.splits;
  return work;
}

DEVICE Work topk_work(const TopkParams& p, int ticket) {
  const int part = quotient(ticket, p.head_tiles), token = quotient(part, p.splits);
  return topk_work(p, token, ticket - part * p.head_tiles.value, part - token * p.splits.value);
}

// The list entries of one step of the softmax.
struct ListStep {
  int slot;   // lane i has the slot of its warp's key i, or -1
  int list;   // 0 or 1, the pool; -1 past the block's last step
  bool last;  // of its ticket
};

// Yields the steps of a block's tickets to warps that each gather WarpKeys of a step's Keys. Entries are loaded a
// step ahead. A step that names no key is skipped, but for a ticket's last: so every ticket has at least one.
template <int Keys, int WarpKeys>
class ListWalk {
  const TopkParams& p;
  int ticket, token;
  int lens[2], step, end_step;  // the steps count through the first list, then the second
  int entries[Keys / 32];       // all of the coming step's, starting with this warp's

  DEVICE_MEMBER int list() const { return step * Keys >= lens[0]; }

  DEVICE_MEMBER void open_ticket() {
    if (ticket >= p.tickets) return;
    const Work work = topk_work(p, ticket);
    token = work.first_token;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const KeyLists& lists = p.lists[i];
      const int given = lists.lens ? __ldg(lists.lens + token * lists.lens_stride) : lists.top_k;
      lens[i] = __shfl_sync(~0u, max(min(given, lists.top_k), 0), 0);
    }
    const int steps = ceil_div(lens[0], Keys) + ceil_div(lens[1], Keys), each = quotient(steps + work.splits - 1, p.splits);
    step = work.split * each, end_step = min(step + each, steps);
  }

  DEVICE_MEMBER void load_entries() {
    const KeyLists& lists = p.lists[list()];
    const int first = (list() ? step - ceil_div(lens[0], Keys) : step) * Keys, length = list() ? lens[1] : lens[0];
    const unsigned thread = thread_index();
#pragma unroll
    for (int i = 0; i < Keys / 32; ++i) {
      const int place = first + (thread / 32 * WarpKeys + thread % 32 + 32 * i) % Keys;
      entries[i] = load_if(ticket < p.tickets && place < length, lists.indices + token * lists.indices_stride + place, ~0u);
    }
  }

 public:
  DEVICE_MEMBER explicit ListWalk(const TopkParams& p) : p(p), ticket(blockIdx.x), token(0), lens{}, step(0), end_step(0) {
    open_ticket();
    load_entries();
  }

  DEVICE_MEMBER ListStep next() {
    const auto names_key = [&](int entry) { return static_cast<uint32_t>(entry) < p.lists[list()].slots; };
    if (ticket >= p.tickets) return {-1, -1, false};
    while (!__any_sync(~0u, names_key(entries[0]) || names_key(entries[Keys / 32 - 1])) && step + 1 < end_step) {
      ++step;
      load_entries();
    }
    const ListStep found = {names_key(entries[0]) ? entries[0] : -1, list(), ++step >= end_step};
    if (found.last) ticket += gridDim.x, open_ticket();
    load_entries();
    return found;
  }
};

// What the warps that compute learn of a step, through shared memory.
template <int Keys>
struct alignas(8) StepNotes {
  uint32_t live[Keys / 32];  // a bit for each key
  bool last;

  // Returns the bits of this warp's keys.
  template <int WarpKeys>
  DEVICE_MEMBER uint32_t write(const ListStep& step) {
    const uint32_t bits = __ballot_sync(~0u, step.slot >= 0);
    const unsigned lane = thread_index() % 32, warp = thread_index() / 32 % (Keys / WarpKeys);
    if (lane < WarpKeys / 8) reinterpret_cast<uint8_t*>(live)[warp * (WarpKeys / 8) + lane] = bits >> 8 * lane;
    if (lane + warp == 0) last = step.last;
    return bits;
  }

  // Bit i is for the key 32 * index + i.
  DEVICE_MEMBER uint32_t live_word(int index) const { return live[index]; }
};
