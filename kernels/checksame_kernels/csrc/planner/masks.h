// Writes the mask section of a plan (see common/plan.h) from the arguments of `plan`, which masks.py has checked.
#pragma once
#include <string.h>

#include <algorithm>
#include <vector>

#include "common/plan.h"
#include "planner/job.h"

constexpr int kMaskPaddingWords = 2;  // a kernel reads three words of a custom mask, from any of its words on

// Sets the interval of the query at `position`. Each mask's interval holds that position, so the union of the
// spans with the intersection of the others is again an interval.
inline void set_interval(const MaskJob& job, int request, int64_t position, QueryMask& query) {
  const int64_t window_start = job.window_left < 0 ? 0 : std::max<int64_t>(position - job.window_left, 0);
  int64_t first = window_start, last = job.kv_lens[request] - 1;
  if (job.causal) last = std::min(last, position);
  if (job.window_right >= 0) last = std::min(last, position + job.window_right);
  if (job.chunk_size) {
    const int64_t chunk_start = position < 0 ? -job.chunk_size : position - position % job.chunk_size;
    first = std::max(first, chunk_start), last = std::min(last, chunk_start + job.chunk_size - 1);
  }
  const int32_t* span = job.spans + int64_t{2} * job.spans_per_request * request;
  for (int i = 0; i < job.spans_per_request; ++i, span += 2) {
    if (span[0] >= span[1] || position < span[0] || position > span[1]) continue;
    first = std::min(first, std::max<int64_t>(span[0], job.clamp_spans ? window_start : 0));
    last = std::max<int64_t>(last, span[1]);
  }
  query.first = first, query.last = std::max<int64_t>(last, -1);
}

// Numbers a request's queries in pre-order, so that a kernel tests ancestry by one comparison. Parents come first.
inline void number_tree(const int32_t* parents, int count, QueryMask* queries) {
  for (int j = count - 1; j >= 0; --j) {
    queries[j].tree_parent = parents[j];
    queries[j].tree_size += 1;
    if (parents[j] >= 0) queries[parents[j]].tree_size += queries[j].tree_size;
  }
  std::vector<int32_t> next_place(count + 1);  // for the next child of the prefix [0] and of each query [j + 1]
  for (int j = 0; j < count; ++j) {
    queries[j].tree_place = next_place[parents[j] + 1];
    next_place[parents[j] + 1] += queries[j].tree_size;
    next_place[j + 1] = queries[j].tree_place + 1;
  }
}

// `bits` must be zero. One multiplication gathers the low bits of eight bytes.
inline void pack_bits(const uint8_t* booleans, int count, uint8_t* bits) {
  for (int i = 0; i < count / 8; ++i) {
    uint64_t eight;
    memcpy(&eight, booleans + 8 * i, 8);
    bits[i] = (eight & 0x0101010101010101) * 0x0102040810204080 >> 56;
  }
  for (int i = count / 8 * 8; i < count; ++i) bits[i / 8] |= (booleans[i] & 1) << i % 8;
}

// `section` must be zero, and as long as masks.py works out.
inline void write_mask_section(const MaskJob& job, int32_t* section) {
  MaskHeader& header = *reinterpret_cast<MaskHeader*>(section);
  QueryMask* queries = reinterpret_cast<QueryMask*>(&header + 1);
  int32_t offset = reinterpret_cast<int32_t*>(queries + job.qo_indptr[job.requests]) - section;
  header.has_tree = job.tree_parents != nullptr;
  if (job.alibi_slopes) {
    header.slopes_offset = offset;
    memcpy(section + offset, job.alibi_slopes, job.q_heads * sizeof(float));
    offset += job.q_heads;
  }
  const uint8_t* booleans = job.custom_mask;
  for (int request = 0; request < job.requests; ++request) {
    const int token = job.qo_indptr[request], count = job.qo_indptr[request + 1] - token, keys = job.kv_lens[request];
    if (job.tree_parents) number_tree(job.tree_parents + token, count, queries + token);
    for (int j = 0; j < count; ++j) {
      set_interval(job, request, keys - count + j, queries[token + j]);
      if (!job.custom_mask) continue;
      queries[token + j].bits_offset = offset;
      pack_bits(booleans, keys, reinterpret_cast<uint8_t*>(section + offset));
      booleans += keys, offset += ceil_div(keys, 32);
    }
  }
}
