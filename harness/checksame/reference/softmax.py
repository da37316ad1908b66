"""Exact attention on one dense block.

Axes: b tile, h KV head, m query, g query head of the group, n key, d channel.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from checksame.reference.options import Options
from checksame.reference.rope import rotate


@dataclass(frozen=True)
class Dense:
    """A block's inputs, in float64 and unrotated."""

    q: Tensor  # bhmgd
    k: Tensor  # bhnd
    v: Tensor  # bhnd
    q_position: Tensor  # b1m1
    k_position: Tensor  # b1n
    hidden: Tensor  # b1m1n
    sinks: Tensor | None  # 1h1g1


@dataclass(frozen=True)
class Softmax:
    scores: Tensor  # bhmgn, -inf where hidden
    weights: Tensor  # bhmgn
    sink_weight: Tensor | None  # bhmg1
    lse: Tensor  # bhmg1
    out: Tensor  # bhmgd


def dots(q: Tensor, k: Tensor) -> Tensor:
    return torch.einsum("bhmgd,bhnd->bhmgn", q, k)


def mix(weights: Tensor, v: Tensor) -> Tensor:
    return torch.einsum("bhmgn,bhnd->bhmgd", weights, v)


def hidden_keys(q_position: Tensor, k_position: Tensor, options: Options) -> Tensor:
    """The positions broadcast."""
    behind = q_position - k_position
    hidden = behind < 0 if options.causal else torch.zeros_like(behind, dtype=torch.bool)
    return hidden | (behind > options.window_left) if options.window_left >= 0 else hidden


def softmax(block: Dense, options: Options) -> Softmax:
    q, k = block.q, block.k
    if options.rope:
        q, k = rotate(q, block.q_position, options.rope), rotate(k, block.k_position, options.rope)
    scores = dots(q, k).mul_(options.scale)
    if cap := options.logits_soft_cap:
        scores.div_(cap).tanh_().mul_(cap)
    scores.masked_fill_(block.hidden, -math.inf)

    top = scores.amax(-1, keepdim=True)
    if block.sinks is not None:
        top = torch.maximum(top, block.sinks)
    top.masked_fill_(top == -math.inf, 0)
    weights = (scores - top).exp_()
    total = weights.sum(-1, keepdim=True)
    sink = None if block.sinks is None else (block.sinks - top).exp_()
    if sink is not None:
        total += sink
    lse = top + total.log()
    total.clamp_(min=1)  # only a row that sees nothing is below 1
    weights /= total
    return Softmax(scores, weights, None if sink is None else sink / total, lse, mix(weights, block.v))
