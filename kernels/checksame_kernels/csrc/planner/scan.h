// Copies a page table of indices and checks it in one pass, for `plan`. validation.py names the faults.
#pragma once
#include <stdint.h>

#include <algorithm>

constexpr int64_t kMaxKeys = 1 << 30;

struct Scan {
  const int32_t *qo_indptr, *kv_indptr, *last_page_len, *entries;
  int32_t* copy;  // [qo_indptr][kv_indptr][kv_lens][the entries that requests own]
  int64_t requests, entry_count, page_size;
  int64_t owned, max_queries, max_page;  // results
};

inline bool copy_and_check(Scan& scan) {
  const int64_t n = scan.requests;
  int32_t *kv_lens = std::copy_n(scan.kv_indptr, n + 1, std::copy_n(scan.qo_indptr, n + 1, scan.copy));
  bool sound = scan.qo_indptr[0] == 0 && scan.kv_indptr[0] == 0 && scan.kv_indptr[n] <= scan.entry_count;
  scan.max_queries = 0;
  for (int64_t i = 0; i < n; ++i) {
    const int64_t queries = int64_t{scan.qo_indptr[i + 1]} - scan.qo_indptr[i], last = scan.last_page_len[i];
    const int64_t pages = int64_t{scan.kv_indptr[i + 1]} - scan.kv_indptr[i];
    const int64_t keys = pages > 0 ? (pages - 1) * scan.page_size + last : 0;
    sound &= queries >= 0 && pages >= 0 && last >= (pages > 0) && last <= scan.page_size && keys <= kMaxKeys;
    kv_lens[i] = keys;
    scan.max_queries = std::max(scan.max_queries, queries);
  }
  if (!sound) return false;

  scan.owned = scan.kv_indptr[n];
  std::copy_n(scan.entries, scan.owned, kv_lens + n);
  int32_t most = -1, signs = 0;
  for (const int32_t *entry = scan.entries, *end = entry + scan.owned; entry < end; ++entry) {
    most = std::max(most, *entry), signs |= *entry;
  }
  scan.max_page = most;
  return signs >= 0;
}
