// The order in which work items run. It changes no result, only the time.
#pragma once
#include <algorithm>
#include <functional>
#include <queue>
#include <unordered_map>
#include <vector>

#include "planner/job.h"
#include "common/plan.h"

struct Item : WorkItem {
  int steps;
};

using Items = std::vector<Item>;

inline double time_of(const Job& job, const Item& item) { return job.costs.item + item.steps * job.costs.step; }

// Builds a static schedule: each item goes to the block that will be free first.
inline void deal(const Job& job, Items& items) {
  using Worker = std::pair<double, int>;  // when it is free, and its last item
  std::priority_queue<Worker, std::vector<Worker>, std::greater<>> workers;
  for (int index = 0; index < static_cast<int>(items.size()); ++index) {
    double start = 0;
    if (index >= job.workers) {
      start = workers.top().first;
      items[workers.top().second].next = index;
      workers.pop();
    }
    workers.push({start + time_of(job, items[index]), index});
  }
}

// Runs a few requests at a time, so that their keys stay in L2. A group holds several waves of work, so that
// the last group has enough short items for all SMs to finish together.
inline void group_by_request(const Job& job, Items& items) {
  constexpr int kWaves = 6;
  std::unordered_map<int, int> items_of, group_of;  // by a request's first token
  for (const Item& item : items) ++items_of[item.first_token];
  const int64_t groups = std::max<int64_t>(1, items.size() * job.kv_heads / (kWaves * job.workers));
  int64_t placed = 0;
  for (const Item& item : items) {
    if (group_of.emplace(item.first_token, placed * groups / items.size()).second) placed += items_of[item.first_token];
  }
  std::vector<Items> grouped(groups);
  for (const Item& item : items) grouped[group_of[item.first_token]].push_back(item);
  items.clear();
  for (const Items& group : grouped) items.insert(items.end(), group.begin(), group.end());
}

// Interleaves decode items, which are memory-bound, with prefill items, which are compute-bound. Both lists are spread
// evenly over the kernel's duration, but a long item starts early enough to end with the rest.
inline void blend(const Job& job, Items& items) {
  Items lists[2];
  double totals[2] = {};
  for (const Item& item : items) {
    const bool decodes = item.first_row == 0 && item.rows < job.rows / 2;
    lists[decodes].push_back(item);
    totals[decodes] += time_of(job, item);
  }
  group_by_request(job, lists[0]);
  const double duration = (totals[0] + totals[1]) * job.kv_heads / job.workers;
  std::vector<std::pair<double, Item>> starts;
  for (int list = 0; list < 2; ++list) {
    const double window = lists[list].empty() ? 0 : std::max(duration - time_of(job, lists[list].back()), 0.0);
    double done = 0;
    for (const Item& item : lists[list]) {
      starts.push_back({std::min(window * done / totals[list], duration - time_of(job, item)), item});
      done += time_of(job, item);
    }
  }
  std::stable_sort(starts.begin(), starts.end(), [](auto& a, auto& b) { return a.first < b.first; });
  std::transform(starts.begin(), starts.end(), items.begin(), [](auto& start) { return start.second; });
}

inline void put_in_order(const Job& job, Items& items) {
  const auto longer = [](const Item& a, const Item& b) { return a.steps > b.steps; };
  if (!std::is_sorted(items.begin(), items.end(), longer)) std::stable_sort(items.begin(), items.end(), longer);
  if (job.order == kDealt) deal(job, items);
  if (job.order == kBlended) blend(job, items);
}
