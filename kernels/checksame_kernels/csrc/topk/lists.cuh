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
  const char *row, *scales;  // lane i has those of its warp's key i
  uint32_t live;             // bit i: that key is listed
  bool exists, last;         // it is not past the block's last step; it is its ticket's last
  bool queries;              // its rows are no keys, but the queries of the ticket that it opens

  // Call from all lanes; each may ask for another key.
  DEVICE_MEMBER const char* row_of(int key) const { return reinterpret_cast<const char*>(__shfl_sync(~0u, reinterpret_cast<int64_t>(row), key)); }
};

// Yields the steps of a block's tickets to warps that each gather WarpKeys of a step's Keys. Entries are loaded a
// step ahead. A step that names no key is skipped, but for a ticket's last: so every ticket has at least one.
template <int Keys, int WarpKeys, bool WithQueries = false>
class ListWalk {
  struct Range { int place, end; };

  const TopkParams& p;
  int ticket = blockIdx.x, token = 0, list = 0;
  bool opening = true;
  const int32_t* indices = nullptr;
  Range range = {}, extra = {};  // what the ticket has left of this list, and of the second if that is still to come
  int entries[Keys / 32];        // all of the coming step's, starting with this warp's

  DEVICE_MEMBER static int own_key() { return (thread_index() / 32 * WarpKeys + thread_index() % 32) % Keys; }

  // The splits share out the steps of both lists.
  DEVICE_MEMBER void open_ticket() {
    if (ticket >= p.tickets) return;
    const Work work = topk_work(p, ticket);
    token = work.first_token, list = 0, opening = true;
    int lens[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const KeyLists& lists = p.lists[i];
      const int given = lists.lens ? __ldg(lists.lens + token * lists.lens_stride) : lists.top_k;
      lens[i] = __shfl_sync(~0u, max(min(given, lists.top_k), 0), 0);
    }
    const int border = ceil_div(lens[0], Keys), steps = border + ceil_div(lens[1], Keys);
    const int each = quotient(steps + work.splits - 1, p.splits), first = work.split * each, end = min(first + each, steps);
    range = {min(first, border) * Keys, min(min(end, border) * Keys, lens[0])};
    extra = {max(first - border, 0) * Keys, min((end - border) * Keys, lens[1])};
  }

  DEVICE_MEMBER void open_list() {
    if (range.place >= range.end) list = 1, range = extra, extra = {};
    indices = p.lists[list].indices + token * p.lists[list].indices_stride;
  }

  DEVICE_MEMBER void load_entries() {
    const int key = own_key();
#pragma unroll
    for (int i = 0; i < Keys / 32; ++i) {
      const int place = range.place + (key ^ 32 * i);
      entries[i] = load_if(place < range.end, indices + place, ~0u);
    }
  }

  // Returns whether the step that it leaves was a ticket's last.
  DEVICE_MEMBER bool advance() {
    bool last = false;
    if ((range.place += Keys) >= range.end) {
      last = extra.place >= extra.end;
      if (last) ticket += gridDim.x, open_ticket();
      open_list();
    }
    load_entries();
    return last;
  }

  DEVICE_MEMBER ListStep queries() const {
    const Work work = topk_work(p, ticket);
    const char* row = RowPlace(p.attention, work, min(own_key(), work.rows - 1)).in(p.attention.q);
    return {row, nullptr, ~0u, true, false, true};
  }

 public:
  DEVICE_MEMBER explicit ListWalk(const TopkParams& p) : p(p) {
    open_ticket();
    open_list();
    load_entries();
  }

  DEVICE_MEMBER ListStep next() {
    if (ticket >= p.tickets) return {};
    if (WithQueries && opening) return opening = false, queries();
    for (;;) {
      const KeyLists& lists = p.lists[list];
      const auto names_key = [&](uint32_t entry) { return entry < lists.slots; };
      const bool live = names_key(entries[0]), any = __any_sync(~0u, live || names_key(entries[Keys / 32 - 1]));
      const uint32_t slot = live ? entries[0] : 0, page = quotient(slot, lists.page_size), offset = slot - page * lists.page_size.value;
      const auto in = [&](const Pool& pool) { return pool.data + page * pool.page_stride + offset * pool.slot_stride; };
      const ListStep found = {in(lists.rows), in(lists.scales), __ballot_sync(~0u, live), true, advance(), false};
      if (any || found.last) return found;
    }
  }
};

// What the warps that compute learn of a step, through shared memory.
template <int Keys>
struct alignas(8) StepNotes {
  uint32_t live[Keys / 32];  // a bit for each key
  bool last;

  template <int WarpKeys>
  DEVICE_MEMBER void write(const ListStep& step) {
    const unsigned lane = thread_index() % 32, warp = thread_index() / 32 % (Keys / WarpKeys);
    if (lane < WarpKeys / 8) reinterpret_cast<uint8_t*>(live)[warp * (WarpKeys / 8) + lane] = step.live >> 8 * lane;
    if (lane + warp == 0) last = step.last;
  }

  // Bit i is for the key 32 * index + i.
  DEVICE_MEMBER uint32_t live_word(int index) const { return live[index]; }
};
