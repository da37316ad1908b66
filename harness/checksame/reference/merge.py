"""Joins attention over parts of the keys."""

import torch
from torch import Tensor


def merge(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """[parts, ..., dim] and [parts, ...] in base e. A part whose LSE is -inf counts for nothing."""
    lse = torch.logsumexp(lses.double(), dim=0)
    empty = lses.isneginf()
    weights = (lses - lse).exp().masked_fill(empty, 0)
    return torch.einsum("p...,p...d->...d", weights, outs.double().masked_fill(empty[..., None], 0)), lse
