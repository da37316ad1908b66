// The Hopper kernels' parameters. runtime/params.py declares the same structs, and the build checks them.
#pragma once
#include "common/params.h"

constexpr int kBoxChannels = 64;  // of a TMA box: 128 bytes, the width of the swizzle

struct MapAxis {
  int64_t size, stride, box;  // the stride is in bytes
};

// A TMA tensor map of 16-bit elements; families/tensor_maps.py chooses the axes. For a GPU the launcher overwrites
// these 128 bytes with the CUtensorMap that they describe. The emulator reads them as they are.
struct alignas(64) TensorMap {
  int64_t address, channels;
  MapAxis axes[4];        // those after the channels; unused ones have size 1
  int64_t axis_count;
  int64_t spare_address;  // for an empty tensor, whose address is null: even a box of zeros touches the map's
};

// Turns a page and a KV head into coordinates of a pool's tensor map, which has no axis left for the head:
//   channel = head * head_channels,   page coordinate = page * page_units + head * head_units
struct MapUnits {
  int32_t head_channels, page_units, head_units;
};

struct HopperParams {
  TensorMap k, v, q, q_pe;  // MLA: ckv and k_pe. Only MLA loads its queries by TMA.
  AttentionParams attention;
  int32_t log2_box_keys;  // one TMA load takes this many keys, all from one page
  int32_t block_rows;     // MLA: the rows of a box of queries, at most 64
  MapUnits k_units, v_units;
};
