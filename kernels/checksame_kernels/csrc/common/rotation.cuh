// Rotary position embedding, on a few neighbouring pairs of a row.
#pragma once
#include "common/packed.cuh"

struct Angle {
  float sine, cosine;

  DEVICE_MEMBER void rotate(float& x, float& y) const {
    const float old_x = x;
    x = fmaf(x, cosine, -y * sine), y = fmaf(y, cosine, old_x * sine);
  }
};

// The pair's frequency, in full circles per position.
DEVICE double turns_of(const Rotation& rotation, int pair) { return rotation.turns * exp2(-pair * rotation.log2_decay); }

// A run of pairs lies in two pieces of the row: side by side if they are interleaved, else one in each half.
template <int Pairs>
struct PairPieces {
  using Piece = Packed<Pairs>;
  Piece pieces[2];

  DEVICE_MEMBER static int channel(const Rotation& rotation, int first_pair, int piece) {
    return rotation.interleaved ? 2 * first_pair + piece * Pairs : first_pair + piece * rotation.pairs;
  }

  template <bool Interleaved>
  DEVICE_MEMBER void rotate(const Angle (&angles)[Pairs]) {
    float channels[2 * Pairs];
#pragma unroll
    for (int i = 0; i < 2 * Pairs; ++i) channels[i] = pieces[i / Pairs][i % Pairs];
#pragma unroll
    for (int pair = 0; pair < Pairs; ++pair) {
      if constexpr (Interleaved) angles[pair].rotate(channels[2 * pair], channels[2 * pair + 1]);
      else angles[pair].rotate(channels[pair], channels[Pairs + pair]);
    }
    pieces[0].round_from(channels);
    pieces[1].round_from(channels + Pairs);
  }
};
