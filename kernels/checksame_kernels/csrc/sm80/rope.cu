// Rotates q and k in place. A block takes one token: neighbouring threads divide a head's pairs.
#include "common/rotation.cuh"

constexpr int kBatch = 5;  // heads that a thread has in flight

// Reduced in double precision, so that it stays exact at long positions.
DEVICE Angle exact_angle(double turns) {
  Angle angle;
  sincospif(static_cast<float>(2 * (turns - rint(turns))), &angle.sine, &angle.cosine);
  return angle;
}

// The heads of k are counted after those of q.
DEVICE Element::Bits* head_of(const RopeParams& p, int head) {
  const Rows& rows = head < p.q_heads ? p.q : p.k;
  const int own = head < p.q_heads ? head : head - p.q_heads;
  return reinterpret_cast<Element::Bits*>(rows.data + blockIdx.x * rows.token_stride + own * rows.head_stride);
}

template <int Pairs, bool Interleaved>
DEVICE void rotate_token(const RopeParams& p) {
  using Pieces = PairPieces<Pairs>;
  const int log2_lanes = p.rotation.pairs > 8 * Pairs ? 4 : 3, stride = THREADS >> log2_lanes;
  const int heads = p.q_heads + p.k_heads, position = p.positions[blockIdx.x * p.position_stride];
  for (int pair = threadIdx.x % (1 << log2_lanes) * Pairs; pair < p.rotation.pairs; pair += Pairs << log2_lanes) {
    const auto piece = [&](int head, int which) -> auto& {
      return reinterpret_cast<typename Pieces::Piece&>(head_of(p, head)[Pieces::channel(p.rotation, pair, which)]);
    };
    Pieces loaded[kBatch];
    const auto load = [&](int first) {
#pragma unroll
      for (int i = 0, head = first; i < kBatch; ++i, head += stride) {
        if (head < heads) loaded[i] = {piece(head, 0), piece(head, 1)};
      }
    };
    int first = threadIdx.x >> log2_lanes;
    load(first);  // the angles are worked out while these arrive

    Angle angles[Pairs];
    double turns = turns_of(p.rotation, pair) * position;
    const double decay = exp2(-p.rotation.log2_decay);
#pragma unroll
    for (int i = 0; i < Pairs; ++i, turns *= decay) angles[i] = exact_angle(turns);

    for (; first < heads; load(first += kBatch * stride)) {
#pragma unroll
      for (int i = 0, head = first; i < kBatch; ++i, head += stride) {
        if (head >= heads) continue;
        loaded[i].template rotate<Interleaved>(angles);
        piece(head, 0) = loaded[i].pieces[0], piece(head, 1) = loaded[i].pieces[1];
      }
    }
  }
}

DEVICE bool holds_quads(const Rows& rows) {
  return (reinterpret_cast<int64_t>(rows.data) | rows.token_stride | rows.head_stride) % sizeof(Packed<4>) == 0;
}

extern "C" __global__ void __launch_bounds__(THREADS) rope(const __grid_constant__ RopeParams p) {
  await_previous_kernel();
  if (p.rotation.pairs % 4 || !holds_quads(p.q) || !holds_quads(p.k)) rotate_token<1, false>(p);
  else if (p.rotation.interleaved) rotate_token<4, true>(p);
  else rotate_token<4, false>(p);
}
