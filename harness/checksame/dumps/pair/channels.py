"""Finds a tensor's channels inside a wider one, as Q's are inside a fused QKV projection."""

import math

import numpy as np

_FEWEST_TOKENS = 6  # to tell one channel from all others by its values
_TRIED = 8  # channels that are looked up before all of them are
_AT_ONCE = 1 << 22  # distances between channels


def error(a: np.ndarray, b: np.ndarray) -> float:
    """Return the median relative error of the rows that both sides have, or infinity if there are none."""
    sizes = np.maximum(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=1))
    errors = np.sort(np.linalg.norm(a - b, axis=1) / sizes)  # NaN sorts last
    count = int(np.isfinite(errors).sum())
    return float(errors[count // 2]) if count else math.inf


def find(part: np.ndarray, whole: np.ndarray, limit: float) -> tuple[range, ...]:
    """Return the channels of `whole` that hold `part` to within `limit`. Both are [tokens, channels]."""
    rows = np.isfinite(part).all(axis=1) & np.isfinite(whole).all(axis=1)
    part, whole, width = part[rows], whole[rows], part.shape[1]
    if not rows.any():
        return ()
    # Fused parts begin at multiples of this. Their first channels are enough to tell where.
    stride, head = math.gcd(width, whole.shape[1]), min(width, 64)
    windows = np.lib.stride_tricks.sliding_window_view(whole, head, axis=1)[
        :, : whole.shape[1] - width + 1 : stride
    ]
    start = stride * int(np.square(windows - part[:, None, :head]).sum(axis=(0, 2)).argmin())
    if error(part, whole[:, start : start + width]) <= limit:
        return (range(start, start + width),)
    if len(part) < _FEWEST_TOKENS:
        return ()
    # Interleaved heads, or the shards of several ranks: each channel is looked up by its values.
    some = part[:, :: -(-width // _TRIED)]
    if error(some.T, whole[:, _nearest(some, whole)].T) > limit / 2:
        return ()
    found = _nearest(part, whole)
    return _as_ranges(found.tolist()) if len(np.unique(found)) == width else ()


def _nearest(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    part, whole = part.astype(float), whole.astype(float)
    squares, stride = np.square(whole).sum(axis=0), max(_AT_ONCE // whole.shape[1], 1)
    pieces = (part[:, at : at + stride] for at in range(0, part.shape[1], stride))
    return np.concatenate([(squares - 2 * piece.T @ whole).argmin(axis=1) for piece in pieces])


def _as_ranges(numbers: list[int]) -> tuple[range, ...]:
    spans: list[range] = []
    for number in numbers:
        last = spans[-1] if spans else range(0)
        step = number - last[-1] if last else 0
        if step > 0 and (len(last) == 1 or step == last.step):
            spans[-1] = range(last.start, number + 1, step)
        else:
            spans.append(range(number, number + 1))
    return tuple(spans)
