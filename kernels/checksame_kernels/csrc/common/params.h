// Kernel arguments, mirrored field by field in params.py. All strides are in bytes.
#pragma once
#include <stdint.h>

// [tokens, heads, dim], dense in dim.
struct Rows {
  char* data;
  int64_t token_stride, head_stride;
};

// [pages, slots, heads, dim], dense in dim. Where pages are addresses, `data` is an offset within a page.
struct Pool {
  char* data;
  int64_t page_stride, slot_stride, head_stride;
};

// Divides by a multiplication; see `quotient`.
struct Divisor {
  uint32_t value, multiplier, shift;
};

struct Paging {
  Divisor page_size;
  int32_t by_address;  // page lists hold 64-bit addresses, not 32-bit indices
};

// Pair i turns by position * turns * 2^(-i * log2_decay) full circles.
struct Rotation {
  double turns, log2_decay;
  int32_t pairs, interleaved;
};

struct AttentionParams {
  int32_t* plan;
  float* partials;
  Rows q, q_pe, out, lse;  // q_pe: MLA only
  Pool k, v;               // MLA: ckv and k_pe
  const float* sinks;      // [q_heads], or null
  Rotation rotation;
  Paging paging;
  Divisor kv_heads, group;
  int32_t causal, window_left, fp8_out;
  float score_scale;  // takes q.k to base-2 logits, or with a soft cap to the argument of tanh
  float cap;          // the soft cap in base-2 logits, or 0
  float v_scale, out_scale;
};

struct AppendParams {
  const void* places;  // a slot mapping; or if slot_bytes is 0, int64 [tokens, 2]: the page and the slot in it
  Rows k, v;
  Pool k_pool, v_pool;
  int32_t heads, k_dim, v_dim, fp8_cache;
  float k_scale, v_scale;
  int32_t slot_bytes, page_size;    // the size of an entry of the slot mapping
  int64_t slot_stride, pool_slots;  // the stride of its entries, in entries
};

struct RopeParams {
  const int32_t* positions;
  Rows q, k;
  Rotation rotation;
  int32_t q_heads, k_heads;
  int64_t position_stride;  // in entries
};

struct MergeParams {
  const char* outs;   // [parts, rows, dim]
  const float* lses;  // [parts, rows]
  char* out;
  float* lse;
  int32_t parts, rows, dim;
};
