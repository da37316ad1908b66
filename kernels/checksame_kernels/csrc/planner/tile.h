// A tile of query rows with all the keys that it sees, before split-KV divides it into work items.
#pragma once
#include <vector>

#include "common/plan.h"
#include "planner/job.h"

struct Tile {
  WorkItem whole;
  int queries, request;  // the request's number of queries, and its index
  int steps = 0;         // key tiles: those of the range in `whole`, then the sparse ones
  int splits = 1;
  std::vector<SparseStep> sparse_steps = {};
};
