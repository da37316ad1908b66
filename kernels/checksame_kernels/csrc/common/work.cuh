// Finds a work item's data: its rows of q and out, its pages, and the keys that each row sees.
#pragma once
#include "common/numeric.cuh"
#include "common/plan.h"

// A work item for one KV head.
struct Work : WorkItem {
  int kv_head;
};

DEVICE PlanHeader& plan_header(const AttentionParams& p) { return *reinterpret_cast<PlanHeader*>(p.plan); }

DEVICE const WorkItem* plan_items(const AttentionParams& p) {
  return reinterpret_cast<const WorkItem*>(&plan_header(p) + 1);
}

DEVICE int ticket_count(const AttentionParams& p) { return plan_header(p).items * p.kv_heads.value; }

// Consecutive tickets are the heads of one item, so that blocks which run together read the same pages.
DEVICE Work work_for(const AttentionParams& p, int ticket) {
  const int index = quotient(ticket, p.kv_heads);
  return {plan_items(p)[index], ticket - index * static_cast<int>(p.kv_heads.value)};
}

struct RowPlace {
  int token, head, position;

  DEVICE_MEMBER RowPlace(const AttentionParams& p, const Work& work, int row) {
    const int packed = work.first_row + row, query = quotient(packed, p.group);
    token = work.first_token + query;
    head = (work.kv_head - query) * static_cast<int>(p.group.value) + packed;
    position = work.diagonal + query;
  }

  DEVICE_MEMBER char* in(const Rows& rows) const {
    return rows.data + token * rows.token_stride + head * rows.head_stride;
  }
};

// The keys [first, last] of a work item that one row attends to.
struct KeyRange {
  int first, last;
};

DEVICE KeyRange visible_keys(const AttentionParams& p, const Work& work, int row) {
  const int position = RowPlace(p, work, row).position;
  return {p.window_left < 0 ? work.key_begin : max(work.key_begin, position - p.window_left),
          p.causal ? min(position, work.key_end - 1) : work.key_end - 1};
}

// The index or the address of the request's page number `nth`; 0 if it is not `wanted`.
DEVICE int64_t page_entry(const AttentionParams& p, const Work& work, int nth, bool wanted) {
  const int32_t* entry = p.plan + work.page_offset + (nth << p.paging.by_address);
  const uint64_t low = load_if(wanted, entry), high = load_if(wanted && p.paging.by_address, entry + 1);
  return high << 32 | low;
}
