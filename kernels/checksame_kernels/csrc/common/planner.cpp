// Cuts a batch into work items, on the host.
//
// Long tiles are split where a cost model says that it pays. A tile's splits depend only on its length and on
// one limit for the whole batch, so twin requests are split alike and give the same bits.
#include <string.h>

#include <algorithm>
#include <vector>

#include "common/estimate.h"
#include "common/ordering.h"
#include "common/scan.h"

namespace {

constexpr int kHeaderWords = sizeof(PlanHeader) / 4, kItemWords = sizeof(WorkItem) / 4;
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
      tiles.push_back({item, ceil_div(item.key_end - item.key_begin, job.keys), queries, request});
    }
  }
  std::stable_sort(tiles.begin(), tiles.end(), [](const Tile& a, const Tile& b) { return a.steps > b.steps; });
  return tiles;
}

void limit_steps(std::vector<Tile>& tiles, int limit) {
  for (Tile& tile : tiles) tile.splits = std::clamp(ceil_div(tile.steps, limit), 1, kMaxSplits);
}

int first_step(const Tile& tile, int split) { return int64_t{tile.steps} * split / tile.splits; }

Summary measure(const Job& job, const std::vector<Tile>& tiles) {
  Summary summary = {};
  int64_t counters = 0;
  for (const Tile& tile : tiles) {
    summary.items += tile.splits;
    if (tile.splits == 1) continue;
    summary.partial_rows += int64_t{tile.splits} * tile.whole.rows * job.kv_heads;
    counters += job.kv_heads;
  }
  summary.pages_offset = (kHeaderWords + summary.items * kItemWords + counters + 3) / 4 * 4;
  summary.words = summary.pages_offset + int64_t{job.kv_indptr[job.requests]} * job.page_words;
  return summary;
}

// The smallest limit on an item's steps that gives no more than `items` items, which exceeds the tiles.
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

// Tries the limits that fill the device with a part of a wave of blocks, or with a few whole ones.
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

void write_plan(const Job& job, const std::vector<Tile>& tiles, const Summary& summary, int32_t* words) {
  std::vector<WorkItem> items;
  PlanHeader header = {static_cast<int32_t>(summary.items), 0, 0};
  int partial = 0, counter = kHeaderWords + summary.items * kItemWords;
  for (const Tile& tile : tiles) {
    WorkItem item = tile.whole;
    item.page_offset += summary.pages_offset;
    item.splits = tile.splits;
    item.first_partial = partial;
    item.counter_offset = counter;
    for (item.split = 0; item.split < tile.splits; ++item.split) {
      item.key_begin = tile.whole.key_begin + first_step(tile, item.split) * job.keys;
      item.key_end = std::min(tile.whole.key_end, tile.whole.key_begin + first_step(tile, item.split + 1) * job.keys);
      items.push_back(item);
    }
    if (tile.splits == 1) continue;
    header.split_items += tile.splits;
    partial += tile.splits * item.rows;
    counter += job.kv_heads;
  }
  put_in_order(job, items);
  memset(words, 0, 4 * summary.pages_offset);
  memcpy(words, &header, sizeof(header));
  std::copy_n(reinterpret_cast<const char*>(items.data()), items.size() * sizeof(WorkItem),
              reinterpret_cast<char*>(words + kHeaderWords));
}

}  // namespace

extern "C" __attribute__((visibility("default"))) int32_t scan(Scan* table) { return is_sound(*table); }

// Fills `summary`, and if the plan fits in `room` words writes all of it but the page list.
extern "C" __attribute__((visibility("default"))) void plan(const Job* job, Summary* summary, int32_t* words,
                                                            int64_t room, int32_t with_estimate) {
  std::vector<Tile> tiles = cut_tiles(*job);
  split_tiles(*job, tiles);
  *summary = measure(*job, tiles);
  if (with_estimate) summary->nanoseconds = estimate(*job, tiles);
  if (summary->words <= room) write_plan(*job, tiles, *summary, words);
}
