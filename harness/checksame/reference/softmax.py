"""Exact attention on one dense block.

Axes: b tile, h KV head, m query, g query head of the group, n key, d channel.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from checksame.attention import Attention, Places
from checksame.attention.score_mod import dots, head_products

_HOPELESS = 50.0  # the logarithm of a drift that leaves nothing of the weights; keeps the bounds finite


@dataclass(frozen=True)
class Dense:
    """A block's real inputs in float64, before any score mod has transformed them."""

    q: Tensor  # bhmgd
    k: Tensor  # bhnd
    v: Tensor  # bhnd
    places: Places  # bhmgn
    hidden: Tensor  # bhmgn, broadcast
    sinks: Tensor | None  # 1h1g1


@dataclass(frozen=True)
class Softmax:
    stages: list[Tensor]  # bhmgn: the scores before each score mod, then after the last
    weights: Tensor  # bhmgn
    sink_weight: Tensor | None  # bhmg1
    lse: Tensor  # bhmg1
    out: Tensor  # bhmgd

    @property
    def scores(self) -> Tensor:
        """The final scores, with -inf for hidden keys."""
        return self.stages[-1]


def mix(weights: Tensor, v: Tensor) -> Tensor:
    """Multiply bhmgn and bhnd to bhmgd."""
    return head_products(weights, v.flatten(0, 1))


def sinks_in(attention: Attention, sinks: Tensor | None) -> Tensor | None:
    """Return the call's sinks, if the attention uses them."""
    return next((logits for mod in attention.scores if (logits := mod.extra_logits(sinks)) is not None), None)


def products(block: Dense, attention: Attention) -> Tensor:
    """Return scale * q . k, before any score mod is applied to it."""
    q, k = block.q, block.k
    for mod in attention.scores:
        q, k = mod.prepare(q, k, block.places)
    return dots(q, k).mul_(attention.scale)


def softmax(block: Dense, attention: Attention, scaled_products: Tensor | None = None) -> Softmax:
    """Compute a block's attention. `scaled_products`, if given, replaces `products` and is overwritten."""
    stages = [products(block, attention) if scaled_products is None else scaled_products]
    for mod in attention.scores:
        stages.append(mod.apply(stages[-1], block.places))
    scores = stages[-1].masked_fill_(block.hidden, -math.inf)

    top = scores.amax(-1, keepdim=True)
    if block.sinks is not None:
        top = torch.maximum(top, block.sinks)
    top.nan_to_num_(nan=math.nan, posinf=math.inf, neginf=0)
    weights = (scores - top).exp_()
    total = weights.sum(-1, keepdim=True)
    sink = None if block.sinks is None else (block.sinks - top).exp_()
    if sink is not None:
        total += sink
    lse = top + total.log()
    total.clamp_(min=1)  # only a row that sees nothing is below 1
    weights /= total
    return Softmax(stages, weights, None if sink is None else sink / total, lse, mix(weights, block.v))


def top_weight(exact: Softmax) -> Tensor:
    """Return each row's largest weight, that of a sink included."""
    top = exact.weights.amax(-1, keepdim=True)
    return top if exact.sink_weight is None else torch.maximum(top, exact.sink_weight)


def weight_drift(block: Dense, exact: Softmax, error: Tensor) -> Tensor:
    """Return how far each weight may move when each score is off by at most `error`.

    With errors |e| <= E, out' - out = sum p (exp(e) - 1) (v - out) / sum p exp(e), however large E is.
    """
    # In logarithms: a key whose weight underflows can still win, if E exceeds its distance from the top.
    shrunk = (exact.scores - error).logsumexp(-1, keepdim=True)
    if block.sinks is not None:
        shrunk = torch.logaddexp(shrunk, block.sinks)
    grown = (exact.scores + error).sub_(shrunk.nan_to_num_(neginf=0)).clamp_(max=_HOPELESS).exp_()
    return grown.mul_(error.neg().expm1_().neg_())
