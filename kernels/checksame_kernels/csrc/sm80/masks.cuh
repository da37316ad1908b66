// Masks a warp's logits. A build has one of the two classes, so plain attention pays nothing for the general one.
#pragma once
#include "sm80/products.cuh"
#include "sm80/steps.cuh"

// Causality and the left window, from the kernel's arguments.
class PlainMask {
  const KeyRange ranges[2];  // of the lane's two rows

 public:
  DEVICE_MEMBER PlainMask(const AttentionParams& p, const Work& work, int warp_row)
      : ranges{visible_keys(p, work, warp_row + lane_row(0)), visible_keys(p, work, warp_row + lane_row(1))} {}

  DEVICE_MEMBER void apply(Scores& logits, int first_key, int) const {
    if (first_key < ranges[1].first || first_key + kWarpKeys - 1 > ranges[0].last) mask_scores(logits, first_key, ranges);
  }
};

// Any interval, a tree, a custom mask and ALiBi, from the plan's mask section (see common/plan.h).
class GeneralMask {
  static_assert(kWarpKeys <= 64);
  static constexpr uint64_t kAllKeys = ~uint64_t{0} >> (64 - kWarpKeys);

  struct Row {
    int first, last, tree_place, bits_offset, position;
    float slope;  // in base-2 logits
  };

  const int32_t* const section;
  const MaskHeader header;
  const QueryMask* const queries;  // of the request
  const int diagonal;
  Row rows[2];

  // Bit i says whether the row's interval and custom mask hold the key first_key + i.
  DEVICE_MEMBER uint64_t visible_bits(const Row& row, int first_key, int end_key) const {
    const int first = max(row.first - first_key, 0), last = min(min(row.last, end_key - 1) - first_key, kWarpKeys - 1);
    if (first > last) return 0;
    const uint64_t interval = (~uint64_t{0} << first) & (~uint64_t{0} >> (63 - last));
    if (!row.bits_offset) return interval;
    const uint32_t* words = reinterpret_cast<const uint32_t*>(section) + row.bits_offset + first_key / 32;
    const auto shifted = [&](int i) -> uint32_t { return (uint64_t{__ldg(words + i + 1)} << 32 | __ldg(words + i)) >> first_key % 32; };
    return interval & (uint64_t{kWarpKeys > 32 ? shifted(1) : 0} << 32 | shifted(0));
  }

  // Of this lane's columns, hides the request's own tokens that are neither the row's query nor its ancestors.
  DEVICE_MEMBER void hide_other_branches(uint64_t (&visible)[2], int first_key) const {
#pragma unroll
    for (int i = 0; i < kWarpKeys / 4; ++i) {
      const int column = i / 2 * 8 + i % 2 + lane_column(), query = first_key + column - diagonal;
      const uint64_t bit = uint64_t{1} << column;
      if (query < 0 || !((visible[0] | visible[1]) & bit)) continue;  // which also skips keys past the request's end
      const uint2 subtree = __ldg(reinterpret_cast<const uint2*>(&queries[query].tree_place));  // its place and size
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (rows[half].tree_place - subtree.x >= subtree.y) visible[half] &= ~bit;
      }
    }
  }

  // The distance is taken between integers, so it is exact however large the positions are.
  DEVICE_MEMBER void add_alibi(Scores& logits, int first_key) const {
    const int origin = first_key + lane_column();
    const float distances[2] = {static_cast<float>(rows[0].position - origin), static_cast<float>(rows[1].position - origin)};
    logits.each([&](float& x, int half, int column) { x = fmaf(-rows[half].slope, fabsf(distances[half] - column), x); });
  }

 public:
  DEVICE_MEMBER GeneralMask(const AttentionParams& p, const Work& work, int warp_row)
      : section(p.plan + plan_header(p).masks_offset),
        header(*reinterpret_cast<const MaskHeader*>(section)),
        queries(reinterpret_cast<const QueryMask*>(section + sizeof(MaskHeader) / 4) + work.first_token),
        diagonal(work.diagonal) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const RowPlace place(p, work, min(warp_row + lane_row(half), work.rows - 1));  // padding rows repeat the last
      const QueryMask query = queries[place.position - diagonal];
      const float slope = header.slopes_offset ? __uint_as_float(section[header.slopes_offset + place.head]) : 0.f;
      rows[half] = {query.first, query.last, query.tree_place, query.bits_offset, place.position, slope * kLog2E};
    }
  }

  DEVICE_MEMBER void apply(Scores& logits, int first_key, int end_key) const {
    if (header.slopes_offset) add_alibi(logits, first_key);
    uint64_t visible[2] = {visible_bits(rows[0], first_key, end_key), visible_bits(rows[1], first_key, end_key)};
    if (header.has_tree && first_key + kWarpKeys > diagonal) hide_other_branches(visible, first_key);
    if ((visible[0] & visible[1]) == kAllKeys) return;
    visible[0] >>= lane_column(), visible[1] >>= lane_column();
    logits.each([&](float& x, int half, int column) { x = visible[half] >> column & 1 ? x : minus_infinity(); });
  }
};

#if GENERAL_MASKS
using Mask = GeneralMask;
#else
using Mask = PlainMask;
#endif
