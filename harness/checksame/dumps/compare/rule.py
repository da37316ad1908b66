"""The tests that tell a fault from rounding noise in one pair of tensors. docs/diff.md has the reasons."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from checksame.dumps.compare.drift import FEW_ROWS, TYPICAL_GROWTH, UNRELATED, WORST_GROWTH, Allowance
from checksame.dumps.compare.reach import Carried
from checksame.dumps.compare.rows import Measure, Rows
from checksame.dumps.dtypes import decode
from checksame.dumps.lines import percent

SUSPECT = 0.6  # of the limit
_MANY_ROWS, _THINNING = 1000, 4  # noise has a tail: 4 times as many tokens reach a quarter of the limit
_RATIOS = (64, 4096)  # fewest elements that can show a common factor, and most that are read
_STRAY = {1: 0.25, 64: UNRELATED}  # for a run of so many channels, the error at which it counts as stray
_STRAY_OVER_NOISE = 25

Tolerance = tuple[float, float]  # rtol, atol


@dataclass(frozen=True)
class Fault:
    reason: Literal["jump", "spike", "factor"]
    message: str
    limit: float  # the error beyond which a row counts as failing


def fault_in(rows: Rows, found: Measure, allowed: Allowance) -> Fault | None:
    """Return the first test that the pair fails."""
    if found.error > allowed.limit and not _is_tail(rows, found, allowed):
        return _jump("a row", found.error, allowed.drift, allowed.limit, allowed)
    if fault := _common_factor(rows, found, allowed):
        return fault
    if found.typical > allowed.typical_limit:
        which = "the typical row" if found.differing_rows > 1 else "a row"
        return _jump(which, found.typical, allowed.typical_drift, allowed.typical_limit, allowed)
    for size, least in _STRAY.items():
        least = max(least, _STRAY_OVER_NOISE * max(allowed.drift, allowed.roundoff))
        # All of the row's error would have to lie in so few channels, and no error exceeds 2.
        worth_a_look = min(found.error * (rows.width / size) ** 0.5, 2) > least and rows.width >= 16 * size
        if worth_a_look and (channel := _stray_channels(rows, found.worst_row, size, least)) is not None:
            which = f"channels from {channel} on are" if size > 1 else "one element is"
            return Fault("spike", f"{which} far off, while the rest of the row agrees", 0.9999 * found.error)
    return None


def fault_in_reached(rows: Rows, found: Measure, carried: Carried, allowed: Allowance) -> Fault | None:
    """Return the first test that the rows which expert flips have reached fail, each by its own limits."""
    judged = (carried.worst > 0) & (carried.worst < np.inf) & (found.errors > 0)
    if not judged.any():
        return None
    errors, worst, typical = (x[judged] for x in (found.errors, carried.worst, carried.typical))
    limits = np.maximum(allowed.limit, WORST_GROWTH * worst)
    at = int((errors / limits).argmax())
    if errors[at] > limits[at]:
        return _jump("a row that an expert flip reaches", errors[at], worst[at], limits[at], allowed)
    limits = np.maximum(allowed.typical_limit, TYPICAL_GROWTH * typical)
    at = int((errors / limits).argsort()[(len(errors) - 1) // 2])
    if len(errors) >= FEW_ROWS and errors[at] > limits[at]:
        return _jump(
            "the typical row that an expert flip reaches", errors[at], typical[at], limits[at], allowed
        )
    if len(errors) < FEW_ROWS:  # what a flip does to so few rows can look like a factor
        allowed = replace(allowed, factor_limit=max(allowed.factor_limit, typical[at]))
    return _common_factor(rows, found, allowed)


def hides_everything(found: Measure, carried: Carried) -> bool:
    """Return whether flips have widened the limits so far that a tensor of unrelated rows would pass."""
    typical = carried.typical[found.errors > 0]
    return len(typical) >= FEW_ROWS and TYPICAL_GROWTH * float(np.median(typical)) > UNRELATED


def _jump(which: str, error: float, drift: float, limit: float, allowed: Allowance) -> Fault:
    figures = f"{percent(error)}; {allowed.source} so far was {percent(drift)}, the limit {percent(limit)}"
    return Fault("jump", f"{which} is off by {figures}", float(limit))


def _is_tail(rows: Rows, found: Measure, allowed: Allowance) -> bool:
    """Return whether the worst row is only the far end of many rows' noise.

    Noise thins out steadily. A faulty token stands apart from the others, and a faulty head makes a plateau.
    """
    if rows.size < _MANY_ROWS * rows.width or found.error > min(2 * allowed.limit, allowed.ceiling):
        return False
    errors = found.errors if len(found.errors) else rows.measure(keep_errors=True).errors
    shape = rows.a.shape
    has_heads = len(shape) > 2 and shape[-1] == rows.width and shape[-2] < len(errors) // shape[-2]
    by_token = errors.reshape(-1, shape[-2] if has_heads else 1).max(axis=1)
    return bool((by_token > allowed.limit / _THINNING).sum() >= _THINNING * (by_token > allowed.limit).sum())


def _stray_channels(rows: Rows, start: int, size: int, least: float) -> int | None:
    """Return the first channel of a block of `size` that is far off while the rest of the row agrees.

    The norm of a long row would hide such a block.
    """
    a, b = (side[: len(side) // size * size] for side in rows.row(start))
    if len(a) < size:
        return None
    left_out = ~(np.isfinite(a) & np.isfinite(b))
    a[left_out] = b[left_out] = 0
    size_a, size_b, gaps = (np.linalg.norm(x.reshape(-1, size), axis=1) for x in (a, b, a - b))
    sizes = np.maximum(size_a, size_b)
    errors = gaps / np.maximum(sizes, max(float(np.linalg.norm(sizes)), rows.floor) / len(sizes) ** 0.5)
    at = int(errors.argmax())
    alone = size > 1 or gaps[at] ** 2 > 0.9 * (gaps @ gaps)  # sparse activations have many such elements
    stray = alone and errors[at] > least and errors[at] > _STRAY_OVER_NOISE * np.median(errors)
    return at * size if stray else None


def _common_factor(rows: Rows, found: Measure, allowed: Allowance) -> Fault | None:
    """Look for a factor from A to B that most elements share. Noise has no direction, and gives none."""
    if found.typical <= allowed.factor_limit or "c" in (rows.a.raw.dtype.kind, rows.b.raw.dtype.kind):
        return None
    a, b = (sample.ravel() for sample in rows.samples)
    stride = len(a) // _RATIOS[1] | 1
    ratios = b[::stride].astype(np.float64) / a[::stride]
    if len(ratios := ratios[np.isfinite(ratios)]) < _RATIOS[0]:
        return None
    one_sided = (ratios > 1 + allowed.factor_limit, ratios < 1 - allowed.factor_limit)
    if 2 * max(map(np.count_nonzero, one_sided)) < len(ratios):  # much quicker than the medians
        return None
    factor = float(np.median(ratios))
    spread = float(np.median(abs(ratios - factor)))
    if abs(factor - 1) <= allowed.factor_limit or abs(factor - 1) * min(abs(factor), 1) <= spread:
        return None
    message = f"B is about {factor:.3g} times A throughout, which rounding does not cause"
    return Fault("factor", message, allowed.factor_limit)


def outside(rows: Rows, raw_a: np.ndarray, raw_b: np.ndarray, tolerance: Tolerance) -> np.ndarray:
    """Return which elements break |a - b| <= atol + rtol * |b|. Equal infinities agree, and so do two NaN."""
    a, b = decode(raw_a, rows.a.dtype), decode(raw_b, rows.b.dtype)
    unequal = (a != b) & ((a == a) | (b == b))
    if not any(tolerance):
        return unequal
    a, b = rows.wide(raw_a, raw_b)
    gaps = abs(a - b)
    return unequal & ~((gaps <= tolerance[1] + tolerance[0] * abs(b)) & np.isfinite(gaps))


def any_outside(rows: Rows, tolerance: Tolerance) -> bool:
    return any(not rows.same_bits(a, b) and outside(rows, a, b, tolerance).any() for _, a, b in rows.chunks())
