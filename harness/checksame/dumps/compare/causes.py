"""Names what went wrong before attention, from how its inputs differ: RoPE, a cache slot, or the KV heads."""

import re
from collections.abc import Iterator

import numpy as np

from checksame.dumps import names
from checksame.dumps.compare import patterns
from checksame.dumps.compare.drift import UNRELATED
from checksame.dumps.compare.patterns import explains
from checksame.dumps.compare.results import Comparison
from checksame.dumps.pair.aligned import Aligned

_ROTARY = re.compile(r"rotary|rope|(?<![a-z])(?:cos|sin|pe)(?![a-z])")
_CACHE = re.compile(r"cache|(?:^|[./_])(?:k|v|kv|ckv|k_pe|keys?|values?)$")
_BASE = "the RoPE base or frequency scaling differs"
_PAIRING = "RoPE pairs other channels: one side the halves of a head (NeoX), the other neighbours (GPT-J)"


def input_cause(item: Comparison, both: Aligned) -> str | None:
    """Return the cause that explains a diverged tensor of queries, keys, values or rotary angles."""
    if not (item.details and item.precision and both.a.raw.ndim > 1) or both.taken:
        return None
    name, place = item.key.name.lower(), int(np.ravel_multi_index(item.details.element, both.a.shape))
    a, b, start = patterns.block_around(both, place)
    if np.iscomplexobj(a) or not (np.isfinite(a).all() and np.isfinite(b).all()):
        return None
    found: list[Iterator[str]] = []
    if _CACHE.search(name) and (item.pair.a.sites or any(both.paged) or "cache" in name):
        axis = 2 if a.ndim == 4 and not any(both.paged) else 0  # transformers' is [batch, heads, keys, dim]
        found.append(_in_cache(np.moveaxis(a, axis, 0), np.moveaxis(b, axis, 0), start[axis]))
    if _ROTARY.search(name) and max(abs(a).max(), abs(b).max()) < 2:
        found.append(_in_table(a, b))
    if _ROTARY.search(name) or (names.attention_operand(name) and "proj" not in name) or "cache" in name:
        found += [_in_rotated(a.reshape(-1, dim), b.reshape(-1, dim)) for dim in patterns.head_dims(a)]
    return next((cause for causes in found for cause in causes), None)


def _in_cache(a: np.ndarray, b: np.ndarray, first: int) -> Iterator[str]:
    """Yield possible causes of a difference between two KV caches: swapped heads, unwritten or stale slots.

    `a` and `b` are [keys, ..., dim], from key number `first` on.
    """
    if a.ndim > 2 and (order := patterns.permutation(np.moveaxis(a, -2, 0), np.moveaxis(b, -2, 0))):
        yield f"the KV heads are swapped: {order}"
    a, b = a.reshape(len(a), -1), b.reshape(len(b), -1)
    gaps, sizes = (np.linalg.norm(x, axis=1) for x in (a - b, np.maximum(abs(a), abs(b))))
    key = int(gaps.argmax())
    wrong = gaps > gaps[key] / 4
    if 2 * wrong.sum() >= len(a):
        return
    slot = f"the slot of key {first + key}"
    more = f" ({wrong.sum()} slots differ)" if wrong.sum() > 1 else ""
    for side, own, other in (("B", b, a), ("A", a, b)):
        distances = np.linalg.norm(own - own[key], axis=1)
        distances[key] = np.inf
        if not own[key].any():
            yield f"in {side}, {slot} holds zeros: it was not written{more}"
        elif explains(own[source := int(distances.argmin())], other[key], own[key]):
            yield f"in {side}, {slot} is stale: it holds key {first + source}{more}"
    if gaps[key] > UNRELATED / 2 * sizes[key]:
        yield f"{slot} holds unrelated values, as a stale slot does{more}"


def _in_table(a: np.ndarray, b: np.ndarray) -> Iterator[str]:
    """Yield the likely cause of a difference between two RoPE tables: the channel pairing, or the base.

    The tables hold cosines or sines, with one or two channels for each frequency.
    """
    if np.linalg.norm(np.sort(a) - np.sort(b)) < np.linalg.norm(a - b) / 16:
        yield _PAIRING
    elif _agrees_in(0, a, b):
        yield f"{_BASE}: only the fastest channel agrees"


def _in_rotated(a: np.ndarray, b: np.ndarray) -> Iterator[str]:
    """Yield the RoPE settings that would explain a difference in q or K: base, positions or pairing.

    `a` and `b` are taken after RoPE, as [heads of all tokens, dim]. The tests rely on a rotation keeping the
    length of each pair of channels.
    """
    dim = a.shape[1]
    sizes = [
        size for size in dict.fromkeys((dim, dim // 2, dim // 4, 64)) if 4 <= size <= dim and not size % 2
    ]
    for start, size in [*((0, size) for size in sizes), *((dim - size, size) for size in sizes[1:])]:
        span = np.arange(start, start + size)
        for first, second in (span.reshape(2, -1), span.reshape(-1, 2).T):
            x, y = (side[:, first] + 1j * side[:, second] for side in (a, b))
            turned, model = abs(x) * np.exp(1j * np.angle(y)), a.copy()
            model[:, first], model[:, second] = turned.real, turned.imag
            if explains(model, a, b):
                # The first pair turns by one radian for each position, whatever the base.
                yield (
                    f"{_BASE}: pairs of channels are turned by other angles, but for the fastest"
                    if _agrees_in(start, a, b)
                    else "RoPE's positions differ, or one side lacks it: pairs are turned by other angles"
                )
    # Under either pairing a head keeps its length, and its last channel hardly turns.
    length_a, length_b = (np.linalg.norm(side, axis=1) for side in (a, b))
    if np.linalg.norm(length_a - length_b) < np.linalg.norm(a - b) / (4 * dim**0.5) and _agrees_in(-1, a, b):
        yield _PAIRING


def _agrees_in(channel: int, a: np.ndarray, b: np.ndarray) -> bool:
    """Return whether this channel's relative error is far below the whole tensor's."""
    own, whole = (
        np.linalg.norm(x - y) / np.linalg.norm(x) for x, y in ((a[..., channel], b[..., channel]), (a, b))
    )
    return bool(own < whole / 4)
