"""Recognises the form of a difference: a factor, an offset, a shift, a permutation, a region."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from checksame.dumps.compare.rows import Rows
from checksame.dumps.dtypes import decode
from checksame.dumps.pair.aligned import Aligned

_BLOCK = 1 << 20  # elements around the worst one that are searched
_EXPLAINED = 0.2  # a pattern leaves at most this share of the difference...
_CLOSE = 0.1  # ...and of the values' own size
_MAX_HEADS = 256
_HEAD_DIMS = (512, 256, 192, 128, 96, 80, 64, 32)
_FACTORS = {math.log(2): "ln 2", 1 / math.log(2): "log2 e"}


def find(both: Aligned, rows: Rows, place: int, failing: np.ndarray | None) -> list[str]:
    """Describe the patterns in how B differs from A, around the element at flat index `place`.

    `failing` holds the failing rows' numbers, unless there are too many.
    """
    found = list(_region(both, rows, failing)) if failing is not None and len(failing) else []
    a, b, _ = block_around(both, place)
    if a.size < 4 or np.iscomplexobj(a) or np.iscomplexobj(b):
        return found
    finite = np.isfinite(a) & np.isfinite(b)
    a, b = np.where(finite, a, 0.0), np.where(finite, b, 0.0)
    relation = next(_relations(a, b), None) if (a != b).any() else None
    if relation:
        whole = a.size == both.a.raw.size
        return [relation + ("" if whole else " (in the part around the worst element)"), *found]
    row_a, row_b = rows.row(place - place % rows.width)
    if len(row_a) >= 4 and np.isfinite(row_a - row_b).all() and (row_a != row_b).any():
        found[:0] = [f"in the worst row, {relation}" for relation in _pointwise(row_a, row_b)][:1]
    return found


def block_around(both: Aligned, place: int) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """Return both tensors with their leading axes cut down around `place`, and where the cut starts."""
    shape, index = list(both.a.shape), np.unravel_index(place, both.a.shape)
    window: list[Any] = []
    for axis, at in enumerate(index):
        shape[axis] = min(
            shape[axis], max(_BLOCK // math.prod(shape[axis + 1 :]) // math.prod(shape[:axis]), 1)
        )
        start = max(0, min(int(at) - shape[axis] // 2, both.a.shape[axis] - shape[axis]))
        window.append(slice(start, start + shape[axis]))
    a, b = (decode(t.raw[(*window, ...)].reshape(shape or [1]), t.dtype) for t in (both.a, both.b))
    corner = [span.start for span in window]
    return a.astype(np.result_type(a, float)), b.astype(np.result_type(b, float)), corner


def head_dims(tensor: np.ndarray) -> list[int]:
    """Return the sizes that a head may have, since the last axis may hold several."""
    width = tensor.shape[-1]
    return list(dict.fromkeys([width, *(dim for dim in _HEAD_DIMS if width % dim == 0)]))


def explains(model: np.ndarray, a: np.ndarray, b: np.ndarray) -> bool:
    """Return whether `model`, which was made from A, accounts for how B differs from A."""
    left = np.linalg.norm(model - b)
    return bool(left < _EXPLAINED * np.linalg.norm(a - b) and left < _CLOSE * np.linalg.norm(b))


def _relations(a: np.ndarray, b: np.ndarray) -> Iterator[str]:
    yield from _pointwise(a, b)
    for axis in (axis for axis, size in enumerate(a.shape) if size > 2):
        x, y = np.moveaxis(a, axis, 0), np.moveaxis(b, axis, 0)
        unit = "row" if axis < a.ndim - 1 else "element"
        for sign, there, here in (("-", slice(-1), slice(1, None)), ("+", slice(1, None), slice(-1))):
            if explains(x[there], x[here], y[here]):
                yield f"B is A shifted by one {unit} along axis {axis}: B[i] = A[i {sign} 1]"
    for axis in range(a.ndim - 1):
        if a.shape[axis] == a.shape[axis + 1] > 2 and explains(a.swapaxes(axis, axis + 1), a, b):
            yield f"B is A with axes {axis} and {axis + 1} transposed"
    for axis in reversed(range(a.ndim - 1)):
        if order := permutation(np.moveaxis(a, axis, 0), np.moveaxis(b, axis, 0)):
            yield f"{'heads' if a.ndim > 2 and axis else 'rows'} are permuted along axis {axis}: {order}"
    for dim in head_dims(a):
        x, y = (side.reshape(-1, a.shape[-1] // dim, dim).swapaxes(0, 1) for side in (a, b))
        if order := permutation(x, y):
            yield f"heads of {dim} channels are permuted: {order}"


def _pointwise(a: np.ndarray, b: np.ndarray) -> Iterator[str]:
    if not a.any() or not b.any():
        yield f"{'B' if a.any() else 'A'} is all zeros"
        return
    factor = float(np.vdot(a, b) / np.vdot(a, a))
    if explains(a * factor, a, b):
        known = next(
            (f" ({name})" for value, name in _FACTORS.items() if abs(factor / value - 1) < 0.005), ""
        )
        yield f"B is A times a constant factor, {factor:.6g}{known}"
    offset = float((b - a).mean())
    if explains(a + offset, a, b):
        yield f"B is A plus a constant, {offset:.4g}"


def permutation(a: np.ndarray, b: np.ndarray) -> str | None:
    """Describe how B reorders A along axis 0, if it does."""
    if not 2 <= len(a) <= _MAX_HEADS:
        return None
    a, b = a.reshape(len(a), -1), b.reshape(len(b), -1)
    sources = ((a * a).sum(axis=1) - 2 * b @ a.T).argmin(axis=1)
    if len(set(sources.tolist())) < len(a) or a.shape[1] < 4 or not explains(a[sources], a, b):
        return None
    moves = [f"B's {to} is A's {source}" for to, source in enumerate(sources.tolist()) if to != source]
    return ", ".join(moves[:4]) + (", ..." if len(moves) > 4 else "")


def _region(both: Aligned, rows: Rows, failing: np.ndarray) -> Iterator[str]:
    shape = both.a.shape
    if len(shape) < 2 or rows.width != shape[-1] or len(failing) < 2:
        return
    for axis, indices in enumerate(np.unravel_index(failing, shape[:-1])):
        held = np.unique(indices).tolist()
        if len(held) == shape[axis]:
            continue
        span = both.taken[axis] if both.taken else range(shape[axis])
        if held[-1] - held[0] + 1 == len(held) > 1:
            tail = held[-1] == shape[axis] - 1 and math.prod(shape[:axis]) == 1 and not any(both.paged)
            padding = " (its end; if that is padding, --slice leaves it out)" if tail else ""
            yield f"only at {span[held[0]]}..{span[held[-1]]} of axis {axis}{padding}"
        elif len(held) <= 6:
            yield f"only at {', '.join(str(span[at]) for at in held)} of axis {axis}"
