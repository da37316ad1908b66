"""Reads a model's dense attention mask as what paged kernels take: lengths, and masks such as a window."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from checksame.attention import Shape
from checksame.attention.building import from_arguments
from checksame.errors import ChecksameError


@dataclass(frozen=True)
class Pattern:
    queries: Tensor  # bool [batch, queries]: those that are not padding
    keys: Tensor  # bool [batch, keys]
    causal: bool
    window_left: int


def pattern_of(visible: Tensor, causal: bool) -> Pattern:
    """Read `visible` [batch, queries, keys] as a full or causal mask. `causal` decides where both fit."""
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
    # Each padding token hides its own key. The last rows under a two-sided window bring no key either.
    only_padding_dropped = ((~queries).sum(1) <= (~keys).sum(1)).all()
    if not (only_padding_dropped and (visible == expected)[queries].all()):
        raise ChecksameError(
            "the model's attention mask is neither full nor causal, with or without a window"
        )
    return Pattern(queries, keys, causal=True, window_left=window_left)


def features_of(visible: Tensor, causal: bool) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """Return which queries and keys are not padding, and the simplest Case settings that give this mask."""
    with suppress(ChecksameError):
        plain = pattern_of(visible, causal)
        return plain.queries, plain.keys, {"causal": plain.causal, "window_left": plain.window_left}
    queries, keys = visible.any(2), visible.any(1)
    masks = [mask[rows][:, columns] for mask, rows, columns in zip(visible, queries, keys, strict=True)]
    shape = Shape(tuple(len(mask) for mask in masks), tuple(mask.shape[1] for mask in masks), 1, 1)
    flat = torch.cat([mask.flatten() for mask in masks])
    for arguments in (*_guesses(masks), {"custom_mask": flat}):
        attention = from_arguments(1.0, arguments, shape)
        if torch.equal(attention.flat_mask(shape, flat.device), flat):
            break
    return (
        queries,
        keys,
        {"causal": False} | {k: v for f in attention.features for k, v in f.settings().items()},
    )


def _guesses(masks: list[Tensor]) -> Iterator[dict[str, Any]]:
    """Yield candidate settings (window, chunks, spans), fitted to each row's first and last visible key."""
    by_request = []
    for mask in masks:
        (m, n), key = mask.shape, torch.arange(mask.shape[1])
        ends = [key.where(mask, n).amin(1), key.where(mask, 0).amax(1)] if m else [key[:0]] * 2
        by_request.append(torch.stack([torch.arange(n - m, n), *ends], 1))
    position, first, last = torch.cat(by_request).T
    left = int((position - first)[first > 0].min().clamp(min=0)) if first.any() else -1
    yield {"window_left": left, "window_right": max(0, int((last - position).max()))}
    if first.any():
        yield {"causal": True, "chunk_size": int(first[first > 0].min())}
    spans = []
    for rows in by_request:  # a span's rows end at its last token, and the first of them is its first
        starts = {end: max(0, at) for at, _, end in reversed(rows.tolist()) if end > max(0, at)}
        spans.append([(start, end) for end, start in sorted(starts.items())])
    for clamp in (False, True):
        yield {"causal": True, "window_left": left, "spans": spans, "clamp_spans": clamp}


def _one_query_each(visible: Tensor) -> bool:
    return visible.shape[1] == 1


def visible_keys(mask: Tensor | None, batch: int, queries: int, keys: int, causal: bool) -> Tensor:
    """Turn a boolean or additive mask [batch, 1, queries, keys], or None, into booleans on the host."""
    if mask is None:
        full = torch.ones(batch, queries, keys, dtype=torch.bool)
        return full.tril(keys - queries) if causal else full
    if mask.ndim != 4 or mask.shape[1] != 1:
        raise ChecksameError(f"the attention mask has the shape {list(mask.shape)}, not [batch, 1, q, k]")
    mask = mask[:, 0, :, :keys].cpu()
    if mask.is_floating_point() and ((mask != 0) & (mask > -1e4)).any():
        raise ChecksameError("the attention mask adds a bias, which paged kernels do not take")
    return (mask == 0 if mask.is_floating_point() else mask.bool()).expand(batch, queries, keys)
