// The cost model: how long a kernel takes over a batch's tiles, as they are split.
#pragma once
#include <algorithm>
#include <cmath>
#include <functional>
#include <queue>
#include <vector>

#include "planner/tile.h"

constexpr double kPairedSlowdown = 1.3;

// The time that L2 or HBM needs to deliver all steps of one KV head. Only a request's first tile reads HBM.
inline double device_time(const Job& job, const std::vector<Tile>& tiles) {
  double steps = 0, distinct_keys = 0;
  std::vector<bool> seen(job.requests);
  for (const Tile& tile : tiles) {
    steps += tile.steps;
    if (!seen[tile.request]) distinct_keys += tile.whole.key_end - tile.whole.key_begin + tile.sparse_steps.size() * job.keys;
    seen[tile.request] = true;
  }
  return std::max(steps * job.costs.step_shared, distinct_keys / job.keys * job.costs.step_memory);
}

inline double merge_time(const Job& job, const std::vector<Tile>& tiles) {
  int64_t most_splits = 0, most_rows = 0, all_rows = 0;
  for (const Tile& tile : tiles) {
    if (tile.splits == 1) continue;
    most_splits = std::max<int64_t>(most_splits, tile.splits);
    most_rows = std::max<int64_t>(most_rows, tile.splits * tile.whole.rows);
    all_rows += int64_t{tile.splits} * tile.whole.rows * job.kv_heads;
  }
  const Costs& costs = job.costs;
  if (!all_rows) return 0;
  return costs.merge + most_splits * costs.merge_split + most_rows * costs.merge_tile_row + all_rows * costs.merge_spread_row;
}

// A time, and how many items or workers have it. Equal ones are simulated together.
using Bunch = std::pair<double, int64_t>;

// The time of each work item if no other block competed for memory, longest first.
inline std::vector<Bunch> item_times(const Job& job, const std::vector<Tile>& tiles) {
  const Costs& costs = job.costs;
  std::vector<Bunch> all, merged;
  for (const Tile& tile : tiles) {
    const int steps = tile.steps / tile.splits, longer = tile.steps % tile.splits;
    const double overhead = costs.item + (tile.splits > 1 ? costs.split : 0);
    if (longer) all.push_back({overhead + (steps + 1) * costs.step, longer});
    all.push_back({overhead + steps * costs.step, tile.splits - longer});
  }
  std::sort(all.rbegin(), all.rend());
  for (const auto& [time, items] : all) {
    if (merged.empty() || merged.back().first != time) merged.push_back({time, 0});
    merged.back().second += items * job.kv_heads;
  }
  return merged;
}

// Every SM gets an equal share of the bandwidth. So if a single wave puts two blocks on some SMs, those run slower.
inline void slow_paired_blocks(const Job& job, std::vector<Bunch>& times) {
  int64_t items = 0;
  for (const Bunch& bunch : times) items += bunch.second;
  if (items > job.workers) return;
  int64_t paired = std::min(2 * (items - job.multiprocessors), items);
  for (size_t i = 0; paired > 0; ++i) {
    const auto [time, count] = times[i];
    if (count > paired) times.push_back({time, count - paired});
    times[i] = {time * kPairedSlowdown, std::min(count, paired)};
    paired -= count;
  }
}

// The factor by which blocks slow down when together they ask for `demand` times the bandwidth: a smooth max(1, demand).
inline double slowdown(double demand) { return std::sqrt(std::sqrt(1 + demand * demand * demand * demand)); }

// Simulates the block scheduler, then stretches each interval by the contention among the blocks that run in it.
inline double estimate(const Job& job, const std::vector<Tile>& tiles) {
  if (tiles.empty()) return 0;
  std::priority_queue<Bunch, std::vector<Bunch>, std::greater<>> ends;
  ends.push({0, job.workers});
  double all_alone = 0;
  std::vector<Bunch> times = item_times(job, tiles);
  slow_paired_blocks(job, times);
  for (auto [time, items] : times) {
    all_alone += time * items;
    while (items) {
      const auto [end, workers] = ends.top();
      const int64_t taken = std::min(workers, items);
      ends.pop();
      ends.push({end + time, taken});
      if (taken < workers) ends.push({end, workers - taken});
      items -= taken;
    }
  }
  const double share = job.kv_heads * device_time(job, tiles) / all_alone;  // of the device, that one worker asks for
  double total = job.costs.launch + merge_time(job, tiles), reached = 0;
  for (int64_t running = job.workers; !ends.empty(); ends.pop()) {
    total += (ends.top().first - reached) * slowdown(running * share);
    reached = ends.top().first, running -= ends.top().second;
  }
  return total;
}
