// The parameters of the top-k MLA kernels. runtime/params.py declares the same structs, and the build checks them.
#pragma once
#include "common/params.h"

// A pool of keys, and for each query token the list of its slots that the token attends to.
struct KeyLists {
  Pool rows;
  Pool scales;             // fp8_v4 only, which keeps them apart from the rows
  const int32_t* indices;  // [tokens, top_k]
  const int32_t* lens;     // [tokens], or null: entries from there on are ignored
  int64_t indices_stride, lens_stride;  // from token to token, in entries
  int32_t top_k;                        // 0 for a pool that is not there
  uint32_t slots;                       // of the pool; entries that name no slot are ignored
  Divisor page_size;
};

// There is no plan. A ticket is (token * splits + split) * head_tiles + head tile, so blocks that run together
// share their keys in L2.
struct TopkParams {
  AttentionParams attention;
  KeyLists lists[2];
  Divisor head_tiles, splits;
  int32_t tile_rows, tickets;
};

struct PackParams {
  const void* slot_mapping;
  Rows ckv, k_pe;
  Pool rows, scales;
  int32_t slot_bytes, page_size;    // the size of an entry of the slot mapping
  int64_t slot_stride, pool_slots;  // the stride of its entries, in entries
};
