// Cuts a batch into work items, on the host.
//
// Long tiles are split where a cost model says that it pays. A tile's splits depend only on its length and on
// one limit for the whole batch, so twin requests are split alike and give the same bits.
#include <string.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <queue>
#include <vector>

#include "common/ordering.h"

namespace {

constexpr int kHeaderWords = sizeof(PlanHeader) / 4, kItemWords = sizeof(WorkItem) / 4;
constexpr int kMaxSplits = 128;
constexpr int kInvariantKeys = 2048, kInvariantSplits = 16, kInvariantQueries = 4;

struct Tile {
  WorkItem whole;
  int steps, queries, request;
  int splits = 1;
};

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

// The share of steps that read device memory: a request's later tiles find its keys in L2.
double uncached_share(const Job& job, const std::vector<Tile>& tiles) {
  double all = 1, distinct = 1;
  std::vector<bool> seen(job.requests);
  for (const Tile& tile : tiles) {
    all += tile.steps;
    if (!seen[tile.request]) distinct += tile.steps;
    seen[tile.request] = true;
  }
  return distinct / all;
}

// Deals the items out to the workers as the device would, then lets those still running share the memory.
double estimate(const Job& job, const std::vector<Tile>& tiles) {
  const Costs& costs = job.costs;
  const int team = std::gcd(job.kv_heads, job.workers);  // heads that move in step are simulated once
  const double step_memory = costs.step_memory * uncached_share(job, tiles);
  const double busy_step = std::max(costs.step, job.workers * step_memory);
  std::vector<double> lengths;  // in steps
  int64_t most_rows = 0, all_rows = 0;
  for (const Tile& tile : tiles) {
    const double overhead = (costs.item + (tile.splits > 1 ? costs.split : 0)) / busy_step;
    for (int split = 0; split < tile.splits; ++split) {
      lengths.push_back(first_step(tile, split + 1) - first_step(tile, split) + overhead);
    }
    const int64_t partial_rows = tile.splits > 1 ? tile.splits * tile.whole.rows : 0;
    most_rows = std::max(most_rows, partial_rows);
    all_rows += partial_rows * job.kv_heads;
  }
  std::sort(lengths.begin(), lengths.end(), std::greater<>());

  std::priority_queue<double, std::vector<double>, std::greater<>> ends({}, std::vector<double>(job.workers / team));
  for (double length : lengths) {
    for (int head = 0; head < job.kv_heads; head += team) {
      const double end = ends.top() + length;
      ends.pop();
      ends.push(end);
    }
  }
  double time = all_rows ? costs.merge + most_rows * costs.merge_tile_row + all_rows * costs.merge_spread_row : 0;
  for (double reached = 0; !ends.empty(); reached = ends.top(), ends.pop()) {
    time += (ends.top() - reached) * std::max(costs.step, ends.size() * team * step_memory);
  }
  return time;
}

// The smallest limit on an item's steps that gives no more than `items` items.
int limit_for(const std::vector<Tile>& tiles, int64_t items) {
  int low = 1, high = std::max(tiles.front().steps, 1);
  while (low < high) {
    const int limit = (low + high) / 2;
    int64_t count = 0;
    for (const Tile& tile : tiles) count += std::max(1, ceil_div(tile.steps, limit));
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

// Fills `summary`, and if the plan fits in `room` words writes all of it but the page list.
extern "C" __attribute__((visibility("default"))) void plan(const Job* job, Summary* summary, int32_t* words,
                                                            int64_t room, int32_t with_estimate) {
  std::vector<Tile> tiles = cut_tiles(*job);
  split_tiles(*job, tiles);
  *summary = measure(*job, tiles);
  if (with_estimate) summary->nanoseconds = estimate(*job, tiles);
  if (summary->words <= room) write_plan(*job, tiles, *summary, words);
}
