"""The figures for a tensor that is reported: a second pass, in double precision."""

import math
from typing import Any

import numpy as np

from checksame.dumps.compare import patterns
from checksame.dumps.compare.results import Comparison, Details
from checksame.dumps.compare.rows import Rows
from checksame.dumps.compare.rule import outside
from checksame.dumps.dtypes import FLOATS, FloatFormat, decode
from checksame.dumps.pair.aligned import Aligned
from checksame.dumps.tensors import Tensor

_KEPT_ROWS = 1 << 20


def details_of(both: Aligned, comparison: Comparison) -> Details:
    rows = Rows(both.a, both.b)
    found = rows.measure()
    totals = _Totals(rows, comparison)
    for start, raw_a, raw_b in rows.chunks():
        totals.add(start, raw_a, raw_b)
    if found.first_unshared is not None:
        place = found.first_unshared
    elif comparison.allowance is None:
        place = totals.worst_mismatch[1]
    else:
        a, b = rows.row(found.worst_row)
        place = found.worst_row + int(np.nan_to_num(abs(a - b), nan=0).argmax())
    failing = np.concatenate([np.zeros(0, np.int64), *totals.failing])
    element = both.index(place)
    token = element[0] if element else 0
    norm_a, norm_b, norm_gap = totals.norms
    return Details(
        shape=list(both.a.shape),
        row=element[:-1],
        element=element,
        a=_value(both.a, place),
        b=_value(both.b, place),
        max_abs=totals.max_abs,
        max_rel=totals.max_rel,
        max_ulps=totals.max_ulps if comparison.precision else None,
        rel_l2=norm_gap / max(norm_a, norm_b) if norm_gap else 0.0,
        cosine=_cosine(norm_a, norm_b, norm_gap),
        elements=rows.size,
        differing=totals.differing,
        mismatches=totals.mismatches,
        rows=-(-rows.size // rows.width),
        failing_rows=totals.failing_count,
        non_finite=(totals.non_finite[0], totals.non_finite[1]),
        patterns=patterns.find(both, rows, place, failing if len(failing) == totals.failing_count else None),
        cache={
            side: paged.locate(token)
            for side, paged in zip("ab", both.paged, strict=True)
            if paged and len(both.a.raw) == _tokens(comparison, side)
        },
    )


class _Totals:
    def __init__(self, rows: Rows, comparison: Comparison) -> None:
        self._rows, self._comparison = rows, comparison
        self.max_abs = self.max_rel = self.max_ulps = 0.0
        self.norms = [0.0, 0.0, 0.0]  # of a, b and a - b
        self.differing = self.mismatches = self.failing_count = 0
        self.non_finite = [0, 0]
        self.failing: list[np.ndarray] = []
        self.worst_mismatch = (-1.0, 0)  # gap, place

    def add(self, start: int, raw_a: np.ndarray, raw_b: np.ndarray) -> None:
        rows = self._rows
        a, b = rows.wide(raw_a, raw_b)
        finite_a, finite_b = np.isfinite(a), np.isfinite(b)
        if not (finite := finite_a & finite_b).all():
            a[~finite] = b[~finite] = 0
        gaps = abs(a - b)
        self.norms = [
            math.hypot(total, _norm(part)) for total, part in zip(self.norms, (a, b, gaps), strict=True)
        ]
        if rows.same_bits(raw_a, raw_b) or not (unequal := outside(rows, raw_a, raw_b, (0, 0))).any():
            return
        self.differing += int(unequal.sum())
        self.non_finite = [
            n + int((unequal & ~own).sum())
            for n, own in zip(self.non_finite, (finite_a, finite_b), strict=True)
        ]
        a, b, size = a[unequal], b[unequal], gaps[unequal]
        self.max_abs = max(self.max_abs, float(size.max()))
        self.max_rel = max(self.max_rel, float(np.nan_to_num(size / abs(b), nan=0, posinf=math.inf).max()))
        if self._comparison.precision:
            form = FLOATS[self._comparison.precision]
            self.max_ulps = max(
                self.max_ulps, float(abs(_ordinal(a.real, form) - _ordinal(b.real, form)).max())
            )
        self._count(start, self._mismatches(raw_a, raw_b, unequal, finite), gaps)

    def _mismatches(
        self, raw_a: np.ndarray, raw_b: np.ndarray, unequal: np.ndarray, finite: np.ndarray
    ) -> np.ndarray:
        rows, item = self._rows, self._comparison
        if item.allowance is None:
            return outside(rows, raw_a, raw_b, item.tolerance or (0, 0))
        limit = item.limit_broken or item.allowance.limit
        over = np.repeat(rows.errors(raw_a, raw_b) > limit, rows.width)[: len(unequal)]
        return unequal & (over | ~finite)

    def _count(self, start: int, mismatches: np.ndarray, gaps: np.ndarray) -> None:
        places = np.flatnonzero(mismatches)
        if not len(places):
            return
        worst = int(places[gaps[places].argmax()])
        if gaps[worst] > self.worst_mismatch[0]:
            self.worst_mismatch = (float(gaps[worst]), start + worst)
        failing = np.unique((start + places) // self._rows.width)
        self.mismatches += len(places)
        self.failing_count += len(failing)
        if self.failing_count <= _KEPT_ROWS:
            self.failing.append(failing)


def _tokens(comparison: Comparison, side: str) -> int:
    return getattr(comparison.pair, side).value.shape[0]


def _norm(values: np.ndarray) -> float:
    norm = float(np.linalg.norm(values))
    if 1e-100 < norm < math.inf or not (peak := float(abs(values).max())):
        return norm
    return peak * float(np.linalg.norm(values / peak))


def _cosine(a: float, b: float, gap: float) -> float | None:
    """Return the cosine similarity of two vectors, from their norms and the norm of their difference."""
    return max(-1.0, min(1.0, (a / b + b / a - gap / a * gap / b) / 2)) if a and b else None


def _ordinal(values: np.ndarray, form: FloatFormat) -> np.ndarray:
    """How many numbers of the format lie between zero and each value, with its sign."""
    exponents = np.where(
        values == 0, form.min_exponent, np.maximum(np.frexp(values)[1] - 1, form.min_exponent)
    )
    steps = np.ldexp(abs(values), form.fraction_bits - exponents)
    return np.copysign((exponents - form.min_exponent) * 2.0**form.fraction_bits + steps, values)


def _value(tensor: Tensor, place: int) -> Any:
    value = decode(tensor.flat(place, place + 1), tensor.dtype).item()
    return str(value) if isinstance(value, complex) else value
