"""Decides whether a pair's error is rounding, drift or a fault. docs/diff.md gives the reasoning."""

from dataclasses import dataclass

import numpy as np

from checksame.dumps.compare.rows import Rows
from checksame.dumps.dtypes import FLOATS, decode

_OVER_ROUNDING, _OVER_DRIFT = 4, 5  # a row fails beyond both of these multiples
SUSPECT = 0.6  # of the limit
# An unrelated or zeroed row has an error of 1 or more, and must fail however far the runs have drifted.
_CEILING = 0.75
_OVER_EARLY_DRIFT = 8  # small drift grows in leaps: a gated MLP can multiply it by 6
_OVER_EARLIER_STEPS = 2
_TAIL_ROWS = (1000, 1 << 22)  # fewest to show a tail, most that are kept
_LONG_TAIL_ROWS, _GAP, _COMPANY, _MOST_HEADS = 4, 2.5, 2, 128
# 8 roundoffs in 16 bits. Wider types lose more to the order of their sums than to one rounding, and fp8
# only stores what was computed more precisely.
_NOISE = {"float64": 2.0**-40, "float32": 2.0**-15, "float16": 2.0**-8, "bfloat16": 2.0**-5}
_FACTOR_ELEMENTS, _FACTOR_OVER_SPREAD = 64, 8
_SPIKE, _SPIKE_SHARE, _SPIKE_OVER_DRIFT = 0.25, 0.9, 32
_BLOCK, _FEWEST_BLOCKS, _BLOCK_OVER_DRIFT = 64, 16, 20

Tolerance = tuple[float, float]  # rtol, atol


@dataclass(frozen=True, slots=True)
class Allowance:
    """The row errors that count as rounding, and as drift."""

    rounding: float
    limit: float
    drift: float  # the worst error so far: of the pair's own step, or of the baseline's


def rounding_of(precision: str) -> float:
    return _NOISE.get(precision) or FLOATS[precision].roundoff


def by_drift(precision: str, drift: float, earlier: float) -> Allowance:
    """`earlier` is the most that this same tensor drifted in the steps before: some heads amplify noise."""
    rounding = rounding_of(precision)
    limit = max(_OVER_ROUNDING * rounding, _OVER_DRIFT * drift, _OVER_EARLIER_STEPS * earlier)
    limit = max(limit, _OVER_EARLY_DRIFT * min(rounding, drift))
    return Allowance(rounding, min(limit, _CEILING), drift)


def by_baseline(precision: str, noise: float) -> Allowance:
    """The baseline has measured the noise, so only a single rounding needs allowing for."""
    rounding = rounding_of(precision)
    least = FLOATS[precision].roundoff if precision in ("float16", "bfloat16") else rounding
    limit = min(max(_OVER_ROUNDING * least, _OVER_DRIFT * noise), _CEILING)
    return Allowance(rounding, max(limit, 1.25 * noise), noise)


def doubt(error: float, precision: str, allowed: Allowance) -> str:
    """What else than a fault could have put a row over the limit, as a remark in brackets."""
    if precision == "float32" and error <= _NOISE["bfloat16"]:
        return " (for fp32; if it was computed in 16 bits, give --precision)"
    if error <= _OVER_DRIFT * allowed.drift:
        return " (after so much drift, a right backend can do that: only recomputing the call tells)"
    return ""


def is_tail(rows: Rows, error: float, allowed: Allowance) -> bool:
    """Whether a row somewhat over the limit is only the far end of many rows' drift.

    The typical row must not have jumped, and the errors must thin out steadily: a stray row stands apart
    from the others, and a faulty head or block makes a plateau.
    """
    count = rows.size // rows.width
    if error > min(2 * allowed.limit, _CEILING) or count < _TAIL_ROWS[0]:
        return False
    stride = -(-count // _TAIL_ROWS[1])
    errors = np.concatenate([rows.errors(a, b)[::stride].copy() for _, a, b in rows.chunks()])
    median, high = np.quantile(errors, [0.5, 0.99])
    if median > max(allowed.rounding, allowed.drift) or error < 1.5 * high:
        return False
    if error <= min(5 * high, 32 * median):
        return True
    heads = rows.a.shape[-2] if rows.a.raw.ndim > 2 and rows.a.shape[-2] <= _MOST_HEADS else 1
    return bool(high <= allowed.drift / 2) and _is_long_tail(errors, error, allowed.drift, heads)


def _is_long_tail(errors: np.ndarray, error: float, drift: float, heads: int) -> bool:
    """A softmax that is close to a tie amplifies drift, in a few rows all over the tensor.

    Their errors lead down to the drift with no gap. The worst has company beyond its own token's heads.
    """
    ladder = np.concatenate([[drift], np.sort(errors[errors > drift]), [error]])
    worst = int(errors.argmax())
    elsewhere = np.delete(errors, np.s_[max(worst - heads + 1, 0) : worst + heads])
    return bool(
        (errors > drift).sum() >= _LONG_TAIL_ROWS
        and (ladder[1:] <= _GAP * ladder[:-1]).all()
        and error <= _COMPANY * elsewhere.max()
    )


def stray_block(rows: Rows, start: int, precision: str, drift: float) -> int | None:
    """The first channel of a stretch that is unrelated while the rest agree: one of many merged heads."""
    a, b = rows.row(start)
    if len(a) % _BLOCK or len(a) < _FEWEST_BLOCKS * _BLOCK:
        return None
    left_out = ~(np.isfinite(a) & np.isfinite(b))
    a[left_out] = b[left_out] = 0
    size_a, size_b, gaps = (np.linalg.norm(x.reshape(-1, _BLOCK), axis=1) for x in (a, b, a - b))
    sizes = np.maximum(size_a, size_b)
    typical = max(float(np.linalg.norm(sizes)), rows.floor) / len(sizes) ** 0.5
    errors = gaps / np.maximum(sizes, typical / 2)
    noise = max(drift, FLOATS[precision].roundoff, float(np.median(errors)))
    stray = errors > max(_CEILING, _BLOCK_OVER_DRIFT * noise)
    return int(stray.argmax()) * _BLOCK if stray.any() else None


def has_spike(rows: Rows, start: int, precision: str, drift: float) -> bool:
    """Whether one element of a row is far off while the rest agree. A long row's norm would hide it."""
    a, b = rows.row(start)
    finite = np.isfinite(a) & np.isfinite(b)
    gaps, sizes = abs(a - b)[finite], np.maximum(abs(a), abs(b))[finite]
    at = gaps.argmax()
    typical = max(float(np.linalg.norm(sizes)), rows.floor) / len(sizes) ** 0.5
    threshold = max(_SPIKE, _SPIKE_OVER_DRIFT * max(drift, FLOATS[precision].roundoff))
    return bool(
        gaps[at] > threshold * max(sizes[at], typical) and gaps[at] ** 2 > _SPIKE_SHARE * (gaps @ gaps)
    )


def common_factor(rows: Rows, error: float, allowed: Allowance) -> float | None:
    """The factor from A to B, if the typical element has it. Rounding is noise, and never gives one."""
    least = max(allowed.rounding, _OVER_DRIFT * allowed.drift)
    if error <= least or rows.a.raw.dtype.kind == "c" or rows.b.raw.dtype.kind == "c":
        return None
    ratios = rows.sample(rows.b).astype(np.float64) / rows.sample(rows.a)
    if len(ratios := ratios[np.isfinite(ratios)]) < _FACTOR_ELEMENTS:
        return None
    factor = float(np.median(ratios))
    spread = float(np.median(abs(ratios - factor)))
    return factor if abs(factor - 1) > max(least, _FACTOR_OVER_SPREAD * spread) else None


def outside(rows: Rows, raw_a: np.ndarray, raw_b: np.ndarray, tolerance: Tolerance) -> np.ndarray:
    """Which elements break |a - b| <= atol + rtol * |b|. Equal infinities, and NaN on both sides, agree."""
    a, b = decode(raw_a, rows.a.dtype), decode(raw_b, rows.b.dtype)
    unequal = (a != b) & ((a == a) | (b == b))
    if not any(tolerance):
        return unequal
    a, b = rows.wide(raw_a, raw_b)
    gaps = abs(a - b)
    return unequal & ~((gaps <= tolerance[1] + tolerance[0] * abs(b)) & np.isfinite(gaps))


def any_outside(rows: Rows, tolerance: Tolerance) -> bool:
    return any(not rows.same_bits(a, b) and outside(rows, a, b, tolerance).any() for _, a, b in rows.chunks())
