"""Reads a dense attention mask as what paged kernels take: lengths, a causal flag and a window."""

from dataclasses import dataclass

import torch
from torch import Tensor

from checksame.errors import ChecksameError


@dataclass(frozen=True)
class Pattern:
    queries: Tensor  # bool [batch, queries]: those that are not padding
    keys: Tensor  # bool [batch, keys]
    causal: bool
    window_left: int


def pattern_of(visible: Tensor, causal: bool) -> Pattern:
    """`visible` is bool [batch, queries, keys]. `causal` decides where the mask itself cannot tell."""
    keys, seeing = visible.any(1), visible.any(2)
    if (visible == keys[:, None])[seeing].all() and not (causal and _one_query_each(visible)):
        return Pattern(seeing, keys, causal=False, window_left=-1)
    place = keys.cumsum(1)[:, None]  # among the keys that remain, from 1
    newest = (visible * place).amax(2)
    before = torch.nn.functional.pad(newest.cummax(1).values, (1, -1))
    queries = newest > before  # a padding token brings no key of its own
    counts = visible.sum(2)
    window_left = int(counts[queries].max()) - 1 if (counts < newest)[queries].any() else -1
    age = (keys.sum(1) - queries.sum(1))[:, None, None] + queries.cumsum(1)[..., None] - place
    expected = keys[:, None] & (age >= 0) & ((age <= window_left) | (window_left < 0))
    if not (visible == expected)[queries].all():
        raise ChecksameError(
            "the model's attention mask is neither full nor causal, with or without a window"
        )
    return Pattern(queries, keys, causal=True, window_left=window_left)


def _one_query_each(visible: Tensor) -> bool:
    return visible.shape[1] == 1


def visible_keys(mask: Tensor | None, batch: int, queries: int, keys: int, causal: bool) -> Tensor:
    """From a boolean or additive mask of [batch, 1, queries, keys], or none. On the host."""
    if mask is None:
        full = torch.ones(batch, queries, keys, dtype=torch.bool)
        return full.tril(keys - queries) if causal else full
    if mask.ndim != 4 or mask.shape[1] != 1:
        raise ChecksameError(f"the attention mask has the shape {list(mask.shape)}, not [batch, 1, q, k]")
    mask = mask[:, 0, :, :keys].cpu()
    if mask.is_floating_point() and ((mask != 0) & (mask > -1e4)).any():
        raise ChecksameError("the attention mask adds a bias, which paged kernels do not take")
    return (mask == 0 if mask.is_floating_point() else mask.bool()).expand(batch, queries, keys)
