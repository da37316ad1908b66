// Finds the keys that a tile of query rows sees under general masks, so that the kernel skips all other key tiles.
#pragma once
#include <algorithm>
#include <vector>

#include "planner/tile.h"

// A set of keys from the range [begin, end), one bit each. Words are aligned as in a row of the custom mask.
class KeySet {
  int first_word, end;
  std::vector<uint32_t> words;

 public:
  KeySet(int begin, int end) : first_word(begin / 32), end(end), words(end / 32 - first_word + 2) {}

  bool has(int key) const { return words[key / 32 - first_word] >> key % 32 & 1; }
  void add(int key) { words[key / 32 - first_word] |= 1u << key % 32; }

  // Adds the keys of [first, last] whose bit is set in `only`, or all of them if that is null.
  void add_range(int first, int last, const uint32_t* only) {
    for (int word = first / 32; first <= last && word <= last / 32; ++word) {
      uint32_t bits = only ? only[word] : ~0u;
      if (word == first / 32) bits &= ~0u << first % 32;
      if (word == last / 32) bits &= ~0u >> (31 - last % 32);
      words[word - first_word] |= bits;
    }
  }

  // The bits of the 32 keys from `key` on.
  uint32_t bits_from(int key) const {
    if (key >= end) return 0;
    const uint32_t* word = &words[key / 32 - first_word];
    return (uint64_t{word[1]} << 32 | word[0]) >> key % 32;
  }

  // The first member from `key` on, or `end`.
  int next(int key) const {
    while (key < end && !bits_from(key)) key += 32;
    return key < end ? key + __builtin_ctz(bits_from(key)) : end;
  }
};

// Adds the query j and its ancestors, as far as its interval and its row of the custom mask (`only`) show them.
inline void add_ancestors(KeySet& seen, const QueryMask* queries, int j, int diagonal, const uint32_t* only) {
  const int first = queries[j].first;
  for (; j >= 0 && diagonal + j >= first; j = queries[j].tree_parent) {
    const int key = diagonal + j;
    if (!only && seen.has(key)) return;  // an earlier row went on from here, and its interval starts no later
    if (!only || only[key / 32] >> key % 32 & 1) seen.add(key);
  }
}

// Covers the members from tile.whole.key_end on with key tiles. Leading full ones extend the tile's range.
inline void cover_with_steps(const Job& job, const KeySet& seen, int end, Tile& tile) {
  WorkItem& item = tile.whole;
  int key = seen.next(item.key_end);
  if (item.key_begin == item.key_end) item.key_begin = item.key_end = key;
  for (; key < end; key = seen.next(key + job.keys)) {
    SparseStep step = {key, {}};
    uint32_t all = ~0u;
    for (int word = 0; 32 * word < job.keys; ++word) all &= step.live[word] = seen.bits_from(key + 32 * word);
    if (all == ~0u && key == item.key_end) item.key_end += job.keys;
    else tile.sparse_steps.push_back(step);
  }
}

// Sets the tile's key range and sparse steps. Together they hold exactly the keys that some row of it sees.
inline void find_visible_keys(const Job& job, Tile& tile) {
  WorkItem& item = tile.whole;
  const MaskHeader& header = *reinterpret_cast<const MaskHeader*>(job.masks);
  const QueryMask* queries = reinterpret_cast<const QueryMask*>(&header + 1) + item.first_token;
  const int first_query = item.first_row / job.group, last_query = (item.first_row + item.rows - 1) / job.group;

  // The intervals of neighbouring queries touch, so their union has no gap.
  int begin = job.kv_lens[tile.request], end = 0;
  for (int j = first_query; j <= last_query; ++j) {
    if (queries[j].first > queries[j].last) continue;
    begin = std::min(begin, queries[j].first), end = std::max(end, queries[j].last + 1);
  }
  item.key_begin = std::min(begin, end), item.key_end = end;
  const bool has_custom_mask = queries[first_query].bits_offset;
  if (begin >= end || !(header.has_tree || has_custom_mask)) return;

  // A tree hides nothing before the request's first query, so the whole key tiles there need no bits.
  const int prefix_end = header.has_tree ? std::clamp(item.diagonal, begin, end) : end;
  item.key_end = has_custom_mask ? begin : prefix_end - (prefix_end - begin) % job.keys;
  KeySet seen(item.key_end, end);
  for (int j = first_query; j <= last_query; ++j) {
    const auto* only = has_custom_mask ? reinterpret_cast<const uint32_t*>(job.masks + queries[j].bits_offset) : nullptr;
    seen.add_range(std::max(queries[j].first, item.key_end), std::min(queries[j].last, prefix_end - 1), only);
    if (header.has_tree) add_ancestors(seen, queries, j, item.diagonal, only);
  }
  cover_with_steps(job, seen, end, tile);
}
