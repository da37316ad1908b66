"""What products in fp8 add to the bounds. docs/judging.md derives each term.

A kernel of this class may round q and the weights to e4m3, and sum in Hopper's short fp8 accumulator.
"""

import torch
from torch import Tensor

from checksame.attention import Attention
from checksame.attention.score_mod import dots
from checksame.basics.tensors import FP8, FP8_MAX
from checksame.reference.call import Rounding
from checksame.reference.softmax import Dense, Softmax, mix, top_weight, weight_drift

_U = 2.0**-4  # e4m3's unit roundoff
_VANISHES = 2.0**-10  # half of its smallest subnormal
_SHORT_SCORE = 2.0**-12  # of |q| . |k|, for each wgmma of 32 channels: it truncates at 2^-13 of the sum
_SHORT_SUM = 2.0**-6  # of the output: that truncation, over some hundred keys between two moves to fp32


def fp8_terms(
    block: Dense, exact: Softmax, attention: Attention, rounding: Rounding
) -> tuple[Tensor, Tensor]:
    """Return what to add to the bounds of the output (bhmgd) and of the LSE (bhmg1)."""
    p, size = exact.weights, exact.out.abs()
    if rounding.equal_scores:  # weights of 1, and sums of a few equal marks, are exact
        return torch.zeros_like(size), torch.zeros_like(exact.lse)
    rounds_q = attention.query.dtype(rounding.dtype) != FP8
    error = _score_error(block, attention, rounds_q).masked_fill_(exact.scores.isneginf(), 0)
    uneven = error
    if rounding.level_scores:  # one error for the whole row, unless q stays in 16 bits for the newest keys
        cached = block.places.key < block.places.keys - block.places.queries
        uneven = error.masked_fill(cached, 0) if rounds_q else torch.zeros_like(error)
    drift = weight_drift(block, exact, uneven)
    lost = torch.minimum(p, _VANISHES * top_weight(exact))
    slip = torch.maximum(_U * p, lost)
    # The row sum is taken either before the weights are rounded, or after.
    out = _about_output(drift, block, exact) + torch.maximum(
        mix(slip, block.v.abs()), _about_output(slip, block, exact)
    )
    if rounding.random_v:
        independent = mix(torch.maximum(4 * _U * p, 6 * lost).square_(), block.v.square())
        independent += 4 * _variance(drift.square(), block, exact)
        # Roundings of equal weights share a sign, and in MLA q's rounding meets the same channels in V.
        common = (slip.sum(-1, keepdim=True) + _U * rounds_q) * size
        out = torch.minimum(out, independent.sqrt_() + common)
    out += _SHORT_SUM * (size + mix(p, block.v.abs()) / 32)
    # `drift` grows as exp(2 E), but an LSE moves by no more than its scores do. Twice that leaves a margin.
    lse = drift.sum(-1, keepdim=True).minimum(2 * uneven.amax(-1, keepdim=True)) + slip.sum(-1, keepdim=True)
    return out, lse + error.amax(-1, keepdim=True) if rounding.level_scores else lse


def _score_error(block: Dense, attention: Attention, rounds_q: bool) -> Tensor:
    q, k = block.q.abs(), block.k.abs()
    for mod in attention.scores:
        q, k = mod.channel_sizes(q), mod.channel_sizes(k)
    error = dots(q, k).mul_(_SHORT_SCORE * max(4, q.shape[-1] / 32))
    if rounds_q:  # as it is, where large values saturate; or scaled to the range, where small ones vanish
        floor = _VANISHES * (q.amax(-1, keepdim=True) / FP8_MAX).clamp(min=1)
        error += dots(torch.maximum(_U * q, torch.minimum(q, floor)).square_(), k.square()).sqrt_().mul_(2)
        error += dots((q - FP8_MAX).clamp_(min=0), k)
    return error.mul_(attention.scale)


def _variance(weights: Tensor, block: Dense, exact: Softmax) -> Tensor:
    """Return sum weights * (v - out)^2."""
    out, total = exact.out, weights.sum(-1, keepdim=True)
    return (mix(weights, block.v.square()) - out * (2 * mix(weights, block.v) - total * out)).clamp_(min=0)


def _about_output(weights: Tensor, block: Dense, exact: Softmax) -> Tensor:
    """Bound sum weights * |v - out| by Cauchy-Schwarz. A mean that all of V shares drops out."""
    return (weights.sum(-1, keepdim=True) * _variance(weights, block, exact)).sqrt_()
