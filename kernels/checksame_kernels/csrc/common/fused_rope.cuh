// RoPE inside attention: rotates the rows of a tile in shared memory.
//
// Angles are 64-bit fixed-point fractions of a circle, so integer overflow does the range reduction exactly. On the
// reduced angle the hardware's sine and cosine are good to 2^-20. A thread calls them only for its first key of a tile,
// and gets those of its other keys (at most 15) by complex multiplication.
#pragma once
#include "common/rotation.cuh"
#include "common/work.cuh"

// The block's first Threads threads call it together.
template <int Dim, int Threads>
class FusedRope {
  static constexpr int kLanes = Dim % 128 == 0 ? 16 : 8;  // that share a row
  static constexpr int kStride = Threads / kLanes;        // from one of a thread's rows to the next
  uint64_t frequencies[Dim / 2];

  template <int Pairs>
  DEVICE_MEMBER void angles_at(int64_t position, int pair, Angle (&angles)[Pairs]) const {
#pragma unroll
    for (int i = 0; i < Pairs; ++i) {
      const float radians = static_cast<int32_t>(frequencies[pair + i] * position >> 32) * (0x1p-31f * kPi);
      angles[i] = {fast_sin(radians), fast_cos(radians)};
    }
  }

  // A thread loads a batch of rows before it stores one, since the compiler must assume that they alias.
  template <bool Consecutive, int Batch, int Pairs, bool Interleaved, class TileType, class PositionOfRow>
  DEVICE_MEMBER void rotate_by(const Rotation& rotation, TileType& tile, int rows, PositionOfRow position_of) const {
    using Pieces = PairPieces<Pairs>;
    static_assert(TileType::kHeight % (Batch * kStride) == 0);
    const unsigned thread = thread_index();
#pragma unroll 1
    for (int pair = thread % kLanes * Pairs; pair < rotation.pairs; pair += kLanes * Pairs) {
      const int channels[2] = {Pieces::channel(rotation, pair, 0), Pieces::channel(rotation, pair, 1)};
      const auto piece = [&](int row, int which) -> auto& {
        return reinterpret_cast<typename Pieces::Piece&>(tile.at(row, channels[which]));
      };
      Angle angles[Pairs], steps[Pairs];
      if constexpr (Consecutive) angles_at(position_of(thread / kLanes), pair, angles), angles_at(kStride, pair, steps);
#pragma unroll 1
      for (int first = thread / kLanes; first < rows; first += Batch * kStride) {
        Pieces loaded[Batch];
#pragma unroll
        for (int i = 0; i < Batch; ++i) loaded[i] = {piece(first + i * kStride, 0), piece(first + i * kStride, 1)};
#pragma unroll
        for (int i = 0; i < Batch; ++i) {
          const int row = first + i * kStride;
          if constexpr (!Consecutive) angles_at(position_of(row), pair, angles);
          loaded[i].template rotate<Interleaved>(angles);
          piece(row, 0) = loaded[i].pieces[0], piece(row, 1) = loaded[i].pieces[1];
          if constexpr (Consecutive) {
#pragma unroll
            for (int j = 0; j < Pairs; ++j) steps[j].rotate(angles[j].cosine, angles[j].sine);
          }
        }
      }
    }
  }

  template <bool Consecutive, int MostBatch, class TileType, class PositionOfRow>
  DEVICE_MEMBER void rotate(const Rotation& rotation, TileType& tile, int rows, PositionOfRow position_of) const {
    constexpr int kEach = TileType::kHeight / kStride, kBatch = kEach < MostBatch ? kEach : MostBatch;
    if (rotation.pairs % 4) rotate_by<Consecutive, 1, 1, false>(rotation, tile, rows, position_of);
    else if (rotation.interleaved) rotate_by<Consecutive, kBatch, 4, true>(rotation, tile, rows, position_of);
    else rotate_by<Consecutive, kBatch, 4, false>(rotation, tile, rows, position_of);
  }

 public:
  // A barrier must follow.
  DEVICE_MEMBER void prepare(const Rotation& rotation) {
    for (int pair = threadIdx.x; pair < rotation.pairs; pair += Threads) {
      const double turns = turns_of(rotation, pair);
      frequencies[pair] = (turns - floor(turns)) * 0x1p64;
    }
  }

  // Both may also rotate padding rows, which hold zeros.
  template <class TileType>
  DEVICE_MEMBER void rotate_queries(const AttentionParams& p, const Work& work, TileType& q) const {
    rotate<false, 2>(p.rotation, q, work.rows, [&](int row) { return RowPlace(p, work, row).position; });
  }

  template <class TileType>
  DEVICE_MEMBER void rotate_keys(const AttentionParams& p, TileType& k, int first_key, int end_key) const {
    const int keys = min(end_key - first_key, TileType::kHeight);
    rotate<true, 4>(p.rotation, k, keys, [&](uint32_t row) { return first_key + row; });
  }
};
