// Rotary position embedding. Angles are reduced in double precision, so they stay exact at long positions.
#pragma once
#include "common/numeric.cuh"

struct RotaryPair {
  int first, second;  // its two channels
  double turns;       // for each position

  DEVICE_MEMBER RotaryPair(const Rotation& rotation, int pair)
      : first(rotation.interleaved ? 2 * pair : pair),
        second(rotation.interleaved ? 2 * pair + 1 : pair + rotation.pairs),
        turns(rotation.turns * exp2(-pair * rotation.log2_decay)) {}
};

struct Angle {
  float sine, cosine;

  DEVICE_MEMBER Angle(const RotaryPair& pair, int position) {
    const double turns = pair.turns * position;
    sincospif(static_cast<float>(2 * (turns - rint(turns))), &sine, &cosine);
  }

  DEVICE_MEMBER void rotate(Element::Bits& first, Element::Bits& second) const {
    const float x = to_float<Element>(first), y = to_float<Element>(second);
    first = from_float<Element>(x * cosine - y * sine);
    second = from_float<Element>(y * cosine + x * sine);
  }
};
