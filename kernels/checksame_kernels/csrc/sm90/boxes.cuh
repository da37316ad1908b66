// Places TMA boxes of keys so that they never read a slot outside the work item: such a slot may hold NaN.
//
// TMA loads a box of fixed size, and writes zeros for the rows that are out of the tensor map's bounds. So a pool's map
// has two axes with the slot's stride, `row` and `shift`. A partial box is placed across one end of `row`, which puts
// its unwanted rows out of bounds, and `shift` moves the others back onto the wanted slots:
//
//   without its first s rows:  row = -s             shift = slot + s
//   only its first n rows:     row = kRowAxis - n   shift = slot + n   wrap = kRowAxis
//
// The axis `wrap` has a stride that overflows 64 bits so as to subtract kRowAxis slots. (A map that began before the
// pool would be simpler, but a load out of bounds faults if the map's first byte is unmapped.)
#pragma once
#include "common/work.cuh"
#include "sm90/ptx.cuh"

// The key in the first step's first column: on a box's boundary, unless the whole item lies within one box.
DEVICE int first_column_key(const WorkItem& item, int log2_box_keys) {
  const int first_box = item.key_begin >> log2_box_keys;
  return first_box == (item.key_end - 1) >> log2_box_keys ? item.key_begin : first_box << log2_box_keys;
}

// The box that holds the keys from `key` on.
DEVICE Box key_box(const HopperParams& h, const Work& work, int key) {
  const AttentionParams& p = h.attention;
  const int size = 1 << h.log2_box_keys;
  if (key >= work.key_end) return {-size, 0, 0, 0};
  const int nth = quotient(key, p.paging.page_size), slot = key - nth * p.paging.page_size.value;
  const int page = __ldg(p.plan + work.page_offset + nth), live = work.key_end - key;
  if (live < size) return {kRowAxis - live, slot + live, work.kv_head, page};
  const int skipped = max(work.key_begin - key, 0);
  return {-skipped, slot + skipped, work.kv_head, page};
}
