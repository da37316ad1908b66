// Copies a page table of indices and checks it in one pass, for `plan`. validation.py names the faults.
#pragma once
#include <stdint.h>

#include <algorithm>

constexpr int64_t kMaxKeys = 1 << 30;

struct Scan {
  const int32_t *qo_indptr, *kv_indptr, *last_page_len, *entries;
  int32_t* copy;   // receives [qo_indptr][kv_indptr][kv_lens]
  int32_t* pages;  // receives the entries that requests own
  int64_t requests, entry_count, page_size;
};

enum Finding { kOwnedPages, kMaxQueries, kMaxPage, kTokens };

// Returns the largest entry, taken as unsigned, so that a negative one shows. With pages of one token this is most
// of a plan's time, and baseline x86-64 has no vector instruction for such a maximum.
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
__attribute__((target_clones("avx2", "default")))
#endif
static uint32_t copy_pages(const int32_t* __restrict entries, int64_t count, int32_t* __restrict pages) {
  uint32_t largest = 0;
  for (int64_t i = 0; i < count; ++i) {
    const uint32_t entry = entries[i];
    pages[i] = entry;
    largest = entry > largest ? entry : largest;
  }
  return largest;
}

// Returns whether the table is valid, and if so sets each Finding.
inline bool copy_and_check(const Scan& scan, int64_t* found) {
  const int64_t n = scan.requests;
  int32_t* kv_lens = std::copy_n(scan.kv_indptr, n + 1, std::copy_n(scan.qo_indptr, n + 1, scan.copy));
  bool valid = scan.qo_indptr[0] == 0 && scan.kv_indptr[0] == 0 && scan.kv_indptr[n] <= scan.entry_count;
  found[kMaxQueries] = 0;
  for (int64_t i = 0; i < n; ++i) {
    const int64_t queries = int64_t{scan.qo_indptr[i + 1]} - scan.qo_indptr[i], last = scan.last_page_len[i];
    const int64_t pages = int64_t{scan.kv_indptr[i + 1]} - scan.kv_indptr[i];
    const int64_t keys = pages > 0 ? (pages - 1) * scan.page_size + last : 0;
    valid &= queries >= 0 && pages >= 0 && last >= (pages > 0) && last <= scan.page_size && keys <= kMaxKeys;
    kv_lens[i] = keys;
    found[kMaxQueries] = std::max(found[kMaxQueries], queries);
  }
  if (!valid) return false;

  const int64_t owned = found[kOwnedPages] = scan.kv_indptr[n];
  found[kMaxPage] = owned ? int64_t{copy_pages(scan.entries, owned, scan.pages)} : -1;
  found[kTokens] = scan.qo_indptr[n];
  return found[kMaxPage] <= INT32_MAX;
}
