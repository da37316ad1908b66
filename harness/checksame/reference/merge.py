"""Merges attention over disjoint parts of the keys, as split-KV kernels do."""

import torch
from torch import Tensor


def merge(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """Merge outputs [parts, ..., dim] by their base-e LSEs [parts, ...]. A part with LSE -inf is ignored."""
    lse = torch.logsumexp(lses.double(), dim=0)
    empty = lses.isneginf()
    weights = (lses - lse).exp().masked_fill(empty, 0)
    return torch.einsum("p...,p...d->...d", weights, outs.double().masked_fill(empty[..., None], 0)), lse
