// Cuts a batch into work items, on the host.
//
// Long tiles are split where a cost model says that it pays. A tile's splits depend only on its length and on
// one limit for the whole batch, so twin requests are split alike and give the same bits.
#include <string.h>

#include <algorithm>
#include <vector>

#include "planner/estimate.h"
#include "planner/masks.h"
#include "planner/ordering.h"
#include "planner/scan.h"
#include "planner/visible_keys.h"

namespace {

constexpr int kHeaderWords = sizeof(PlanHeader) / 4, kItemWords = sizeof(WorkItem) / 4, kStepWords = sizeof(SparseStep) / 4;
constexpr int kMaxSplits = 128;
constexpr int kInvariantKeys = 2048, kInvariantSplits = 16, kInvariantQueries = 4;

// Longest first, so that short items fill the gaps at the end.
std::vector<Tile> cut_tiles(const Job& job) {
  std::vector<Tile> tiles;
  for (int request = 0; request < job.requests; ++request) {
    const int queries = job.qo_indptr[request + 1] - job.qo_indptr[request], kv_len = job.kv_lens[request];
    for (int row = 0; row < queries * job.group; row += tiles.back().whole.rows) {
      WorkItem item = {};
      item.first_token = job.qo_indptr[request];
      item.diagonal = kv_len - queries;
      item.first_row = row;
      item.rows = std::min(job.rows, job.one_query ? job.group - row % job.group : queries * job.group - row);
      const int first = item.diagonal + row / job.group, last = item.diagonal + (row + item.rows - 1) / job.group;
      item.key_end = job.causal ? std::max(last + 1, 0) : kv_len;
      item.key_begin = job.window_left < 0 ? 0 : std::clamp(first - job.window_left, 0, item.key_end);
      item.page_offset = job.kv_indptr[request] * job.page_words;
      item.next = -1;
      Tile& tile = tiles.emplace_back(Tile{item, queries, request});
      if (job.masks) find_visible_keys(job, tile);
      tile.steps = ceil_div(tile.whole.key_end - tile.whole.key_begin, job.keys) + tile.sparse_steps.size();
    }
  }
  const auto longer = [](const Tile& a, const Tile& b) { return a.steps > b.steps; };
  if (!std::is_sorted(tiles.begin(), tiles.end(), longer)) std::stable_sort(tiles.begin(), tiles.end(), longer);
  return tiles;
}

void limit_steps(std::vector<Tile>& tiles, int limit) {
  for (Tile& tile : tiles) tile.splits = std::clamp(ceil_div(tile.steps, limit), 1, kMaxSplits);
}

int first_step(const Tile& tile, int split) { return int64_t{tile.steps} * split / tile.splits; }

Summary measure(const Job& job, const std::vector<Tile>& tiles) {
  Summary summary = {};
  int64_t counters = 0, list_words = 0;
  for (const Tile& tile : tiles) {
    summary.items += tile.splits;
    if (!tile.sparse_steps.empty()) list_words += tile.splits + tile.sparse_steps.size() * kStepWords;
    if (tile.splits == 1) continue;
    summary.partial_rows += int64_t{tile.splits} * tile.whole.rows * job.kv_heads;
    counters += job.kv_heads;
  }
  summary.steps_offset = kHeaderWords + summary.items * kItemWords + counters;
  summary.masks_offset = (summary.steps_offset + list_words + 3) / 4 * 4;
  summary.pages_offset = summary.masks_offset + job.mask_words;
  summary.words = summary.pages_offset + int64_t{job.kv_indptr[job.requests]} * job.page_words;
  return summary;
}

// The smallest limit on an item's steps that gives no more than `items` items. `items` must exceed the number of tiles.
int limit_for(const std::vector<Tile>& tiles, int64_t items) {
  int64_t steps = 0;
  for (const Tile& tile : tiles) steps += tile.steps;
  // A tile gets at least steps / limit items, and at most one more.
  const int64_t whole = std::max(tiles.front().steps, 1), spare = items - tiles.size();
  int low = std::max<int64_t>(steps / items, 1), high = std::min(steps / spare + 1, whole);
  while (low < high) {
    const int limit = (low + high) / 2;
    int64_t count = 0;
    for (const Tile& tile : tiles) count += std::max(1, (tile.steps + limit - 1) / limit);
    if (count <= items) high = limit;
    else low = limit + 1;
  }
  return low;
}

// Split-KV by the cost model: tries the limits on an item's steps that give 0.25 to 6 waves of blocks.
void split_by_cost(const Job& job, std::vector<Tile>& tiles) {
  const int whole = std::max(tiles.front().steps, 1);
  int best_limit = whole, tried = whole;
  double best_time = 0;
  for (double waves : {0.25, 0.5, 1.0, 2.0, 3.0, 4.0, 6.0}) {
    const int64_t items = waves * job.workers / job.kv_heads;
    if (items <= static_cast<int64_t>(tiles.size())) continue;
    const int limit = limit_for(tiles, items);
    if (limit == tried) continue;
    if (tried == whole) best_time = estimate(job, tiles);
    limit_steps(tiles, tried = limit);
    const Summary summary = measure(job, tiles);
    if (summary.partial_rows > job.max_partial_rows || summary.words > job.max_words) break;
    const double time = estimate(job, tiles);
    if (time < 0.99 * best_time) best_time = time, best_limit = limit;
  }
  limit_steps(tiles, best_limit);
}

void split_tiles(const Job& job, std::vector<Tile>& tiles) {
  if (job.splits) {
    for (Tile& tile : tiles) tile.splits = std::clamp(tile.steps, 1, job.splits);
  } else if (job.batch_invariant) {
    for (Tile& tile : tiles) {
      if (tile.queries > kInvariantQueries) continue;
      tile.splits = std::clamp(ceil_div(int64_t{tile.steps} * job.keys, kInvariantKeys), 1, kInvariantSplits);
    }
  } else if (!tiles.empty()) {
    split_by_cost(job, tiles);
  }
}

// Gives a work item its share of the tile's keys. Sparse steps are written at `list_offset`, which moves on.
void assign_keys(const Job& job, const Tile& tile, Item& item, int32_t* words, int& list_offset) {
  const int begin = first_step(tile, item.split), end = first_step(tile, item.split + 1);
  const int dense = tile.steps - tile.sparse_steps.size();
  const auto key_at = [&](int step) { return step < dense ? tile.whole.key_begin + step * job.keys : tile.whole.key_end; };
  item.steps = end - begin, item.key_begin = key_at(begin), item.key_end = key_at(end);
  if (end <= dense) return;
  const int first = std::max(begin - dense, 0), count = end - dense - first;
  item.steps_offset = list_offset;
  words[list_offset] = count;
  memcpy(words + list_offset + 1, &tile.sparse_steps[first], count * sizeof(SparseStep));
  list_offset += 1 + count * kStepWords;
}

// Writes the plan up to its mask section, into zeroed words.
void write_plan(const Job& job, const std::vector<Tile>& tiles, const Summary& summary, int32_t* words) {
  Items items;
  items.reserve(summary.items);
  PlanHeader header = {static_cast<int32_t>(summary.items), 0, 0, static_cast<int32_t>(summary.masks_offset)};
  int partial = 0, counter = kHeaderWords + summary.items * kItemWords, list_offset = summary.steps_offset;
  for (const Tile& tile : tiles) {
    Item item = {tile.whole};
    item.page_offset += summary.pages_offset;
    item.splits = tile.splits;
    item.first_partial = partial;
    item.counter_offset = counter;
    for (item.split = 0; item.split < tile.splits; ++item.split) {
      assign_keys(job, tile, items.emplace_back(item), words, list_offset);
    }
    if (tile.splits == 1) continue;
    header.split_items += tile.splits;
    partial += tile.splits * item.rows;
    counter += job.kv_heads;
  }
  put_in_order(job, items);
  memcpy(words, &header, sizeof(header));
  for (size_t i = 0; i < items.size(); ++i) {
    memcpy(words + kHeaderWords + i * kItemWords, static_cast<const WorkItem*>(&items[i]), sizeof(WorkItem));
  }
}

}  // namespace

#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT int32_t scan(const Scan* table, int64_t* found) { return copy_and_check(*table, found); }

EXPORT void write_masks(const MaskJob* job, int32_t* section) { write_mask_section(*job, section); }

// Fills `summary`, and returns the plan's first `masks_offset` words, which last until this thread's next call.
// Returns null if the plan is too long for 32-bit offsets.
EXPORT const int32_t* plan(const Job* job, Summary* summary) {
  thread_local std::vector<int32_t> words;
  std::vector<Tile> tiles = cut_tiles(*job);
  split_tiles(*job, tiles);
  *summary = measure(*job, tiles);
  if (summary->words > INT32_MAX) return nullptr;
  if (job->with_estimate) summary->nanoseconds = estimate(*job, tiles);
  words.assign(summary->masks_offset, 0);
  write_plan(*job, tiles, *summary, words.data());
  return words.data();
}
