// The Hopper kernels' arguments, mirrored in params.py.
#pragma once
#include "common/params.h"

// A CUtensorMap; tensor_maps.py gives the axes.
struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

struct HopperParams {
  TensorMap k, v, q, q_pe;  // MLA: ckv and k_pe. Only MLA maps its queries.
  AttentionParams attention;
  int32_t log2_box_keys;  // a bulk copy takes this many keys, all from one page
  int32_t block_rows;     // MLA: the rows of a box of queries, at most 64
};
