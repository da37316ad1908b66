"""How far a right kernel may be from the exact result. docs/judging.md explains each term."""

from dataclasses import replace

import torch
from torch import Tensor

from checksame.attention import Attention
from checksame.attention.score_mod import FP32_SCORE, ErrorTerms, dots, plus
from checksame.reference.call import Rounding
from checksame.reference.fp8_products import fp8_terms
from checksame.reference.softmax import Dense, Softmax, mix, products, top_weight, weight_drift

SMALLEST = 2.0**-126  # the smallest normal fp32 number
_SUM = 2.0**-23


def bounds(block: Dense, exact: Softmax, attention: Attention, rounding: Rounding) -> tuple[Tensor, Tensor]:
    """Return the largest error that rounding can explain, for the output (bhmgd) and the LSE (bhmg1)."""
    u, low = rounding.u, rounding.low
    p, o = exact.weights, exact.out.abs()
    magnitude = _score_magnitude(block, exact, attention, rounding)
    error = _score_error(block, exact, attention, rounding)
    uneven = None if rounding.level_scores else error
    if rounding.new_keys and not rounding.equal_scores:
        uneven = plus(uneven, _new_key_error(block, exact, attention, rounding))
    drift = None if uneven is None else weight_drift(block, exact, uneven)
    keys = (~block.hidden).sum(-1, keepdim=True, dtype=torch.float64)
    summing = (keys + 128).mul_(_SUM / 16)
    smallest = max(rounding.tiny / 2, SMALLEST)
    lost = p.clamp(max=smallest) if low else torch.minimum(p, smallest * top_weight(exact))
    # Weight that a kernel may misplace moves the normaliser, and the whole output with it.
    misplaced = lost.sum(-1, keepdim=True).add_(magnitude, alpha=FP32_SCORE)
    if drift is not None:
        misplaced += drift.sum(-1, keepdim=True)

    # Launches take more time here than arithmetic, so each call adds a whole product.
    v = block.v.abs()
    l1 = mix(p, v)
    floor = mix(lost, v).addcmul_(summing.add(magnitude, alpha=FP32_SCORE), l1).addcmul_(misplaced, o)
    floor += output_floor(attention, rounding)
    floor.add_(keys, alpha=SMALLEST * max(1.0, attention.cache.scale("v")))  # fp32 may flush each product
    roundings = max(rounding.quantised, attention.cache.roundings)  # of V or the output, for the scales
    worst = (u * o).add_(l1, alpha=u * (3 + roundings))
    if drift is not None:
        worst += mix(drift, v)
    if rounding.random_v:
        spread = (p * (u * (6 + roundings))).square_()
        if drift is not None:
            spread.addcmul_(drift, drift, value=4)
        statistical = mix(spread, v.square_()).sqrt_().add_(o, alpha=u * (3 + roundings))
        worst = torch.minimum(worst, statistical)

    lse = misplaced + summing + lse_floor(exact.lse, rounding)
    # Each product of 16 channels truncates a score towards 0. That bias cancels in the output, but not here.
    if (bias := _SUM * block.q.shape[-1] / 16 - FP32_SCORE) > 0:
        lse.add_(magnitude, alpha=bias)
    if not rounding.equal_scores:  # some kernels sum the weights after rounding them
        lse += u
    if rounding.level_scores and error is not None:
        lse += error.amax(-1, keepdim=True)
    if (factors := attention.cache.weight_factors(block.v)) is not None:  # weight * scale underflows sooner
        least = top_weight(exact) * (smallest / factors[:, :, None, None])
        floor += mix((torch.minimum(p, least) - lost).clamp_(min=0), block.v.abs())
    if rounding.precision == "fp8":
        more, more_lse = fp8_terms(block, exact, attention, rounding)
        return worst + floor + more, lse + more_lse
    return worst + floor, lse


def output_floor(attention: Attention, rounding: Rounding) -> float:
    return 2 * rounding.tiny * max(1.0, attention.cache.scale("v"))


def lse_floor(lse: Tensor, rounding: Rounding) -> Tensor:
    """Bound the error from taking the logarithm, changing its base and storing the LSE."""
    return (2 * rounding.u if rounding.low else FP32_SCORE) * (1 + lse.nan_to_num(neginf=0).abs())


def _channel_sizes(x: Tensor, attention: Attention) -> Tensor:
    sizes = x.abs()
    for mod in attention.scores:
        sizes = mod.channel_sizes(sizes)
    return sizes


def _score_magnitude(block: Dense, exact: Softmax, attention: Attention, rounding: Rounding) -> Tensor:
    """Return sum p * scale * (|q| . |k|), which the fp32 error of a row's scores is relative to."""
    added = sum(mod.added_magnitude for mod in attention.scores)
    if rounding.equal_scores:  # q is 0
        magnitude = torch.full_like(exact.lse, added)
    else:
        q, k = (_channel_sizes(x, attention) for x in (block.q, block.k))
        magnitude = mix(exact.weights, k).mul_(q).sum(-1, keepdim=True).mul_(attention.scale)
        if added:
            magnitude += added
    if block.sinks is not None and exact.sink_weight is not None:
        magnitude += exact.sink_weight * block.sinks.nan_to_num(neginf=0).abs()
    return magnitude


def _new_key_error(block: Dense, exact: Softmax, attention: Attention, rounding: Rounding) -> Tensor:
    """Bound how far a score moves if its key is taken from `k_new`, as extend kernels do.

    The statistical bound takes a score's error for an upper limit, which typical errors stay well below.
    This shift is known exactly and always occurs in full, so it is tripled.
    """
    places = block.places
    shift = products(replace(block, k=block.k.to(rounding.dtype) - block.k), attention)
    cached = places.key < places.keys - places.queries
    return shift.abs_().mul_(3).masked_fill_(cached | exact.scores.isneginf(), 0)


def _score_error(block: Dense, exact: Softmax, attention: Attention, rounding: Rounding) -> Tensor | None:
    """Bound each score's error beyond that of an fp32 product. None means that there is no such error."""
    u, low, error = rounding.u, rounding.low, None
    unpacking = attention.cache.product_error(block.q, block.k, u * attention.scale)
    if not (low or attention.scores) and unpacking is None:
        return None
    q, k = (_channel_sizes(x, attention) for x in (block.q, block.k))
    if low:  # q or K is rounded after it is scaled; the channels' errors add in quadrature
        error = dots(q.square(), k.square()).sqrt_().mul_(2 * u * attention.scale)
        if rounding.precision == "low-sums":  # `dim` roundings, of sums no larger than about l2 + |score|
            error += (error / 2 + u * exact.stages[0].abs()) * (2 * q.shape[-1] ** 0.5)
    if unpacking is not None:
        error = plus(error, unpacking)
    for mod, before, after in zip(attention.scores, exact.stages, exact.stages[1:], strict=False):
        error = mod.error(ErrorTerms(block.places, q, k, attention.scale, u, low, before, after), error)
    if low:  # the score is rounded, and so is its distance from the row maximum
        top = exact.scores.amax(-1, keepdim=True)
        error = plus(error, (top - exact.scores).add_(exact.scores.abs(), alpha=2).mul_(u))
    return None if error is None else error.expand_as(exact.scores).masked_fill(exact.scores.isneginf(), 0)
