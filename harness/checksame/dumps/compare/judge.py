"""Compares pairs one after another, carrying the drift along."""

from collections import defaultdict
from typing import Any

from checksame.dumps import names
from checksame.dumps.compare import rule
from checksame.dumps.compare.results import Comparison, Reason
from checksame.dumps.compare.rows import Measure, Rows
from checksame.dumps.dtypes import FLOATS, coarser
from checksame.dumps.entries import Entry, Key
from checksame.dumps.options import Options
from checksame.dumps.pair.aligned import Mismatch, align
from checksame.dumps.pair.caches import unused_slots
from checksame.dumps.pair.pairing import Pair
from checksame.dumps.tensors import Lazy


class Judge:
    def __init__(self, options: Options, pairs: list[Pair], baseline: dict[Key, Entry] | None) -> None:
        self._options, self._baseline = options, baseline
        values = (entry.value for pair in pairs for entry in (pair.a, pair.b))
        self._in_16_bits = any(isinstance(v, Lazy) and v.dtype in ("bfloat16", "float16") for v in values)
        self._drift: dict[Any, float] = defaultdict(float)  # of each step, or of each logged plan
        self._earlier: dict[tuple, float] = defaultdict(float)  # of each tensor, through the steps
        self.without_baseline = 0

    def compare(self, pair: Pair) -> Comparison:
        item = Comparison(pair)
        if isinstance(pair.a.value, str) and pair.a.value == pair.b.value:
            return item
        try:
            both = align(pair, self._options)
        except Mismatch as mismatch:
            return _diverged(item, "mismatch", str(mismatch))
        item.elements, item.remarks = both.a.raw.size, tuple(dict.fromkeys(both.remarks))
        if pair.a.paged and pair.b.paged:
            item.unused = unused_slots(pair.a.paged, pair.b.paged)
        rows = Rows(both.a, both.b)
        found = rows.measure()
        item.error, item.nans = found.error, found.nans
        item.first_nan = None if found.first_nan is None else both.index(found.first_nan)
        drift = self._drift_before(pair)
        if not found.equal:
            self._judge(item, rows, found, drift)
        if self._baseline is None and item.status != "diverged":
            self._drift[_stage(pair)] = max(drift, found.error)
            near_miss = item.suspect and item.allowance and found.error <= item.allowance.limit
            if not near_miss:  # or a fault could creep up from step to step
                self._earlier[pair.key[1:]] = max(self._earlier[pair.key[1:]], found.error)
        return item

    def _judge(self, item: Comparison, rows: Rows, found: Measure, drift: float) -> None:
        precision = item.precision = self._precision(item.pair, rows)
        if precision is None:
            item.error = None
            _diverged(item, "unequal", "integers differ")
            return
        item.tolerance = self._options.tolerance(item.key.name, item.pair.a.file)
        if item.tolerance is None and self._baseline is None:
            item.allowance = rule.by_drift(precision, drift, self._earlier[item.key[1:]])
        elif item.tolerance is None:
            item.allowance = rule.by_baseline(precision, drift)
        item.status = "rounding" if found.error <= rule.rounding_of(precision) else "drifted"
        if found.first_unshared is not None:
            _diverged(item, "non-finite", "NaN or infinity that the other side lacks")
        elif item.allowance is not None:
            self._by_rows(item, rows, found, precision, item.allowance)
        elif item.tolerance == (0, 0):
            _diverged(item, "unequal", "the values are not exactly equal")
        elif item.tolerance and rule.any_outside(rows, item.tolerance):
            _diverged(item, "tolerance", "outside rtol {:g}, atol {:g}".format(*item.tolerance))

    def _by_rows(
        self, item: Comparison, rows: Rows, found: Measure, precision: str, allowed: rule.Allowance
    ) -> None:
        error, worst = found.error, (rows, found.worst_row, precision, allowed.drift)
        if error > allowed.limit and not rule.is_tail(rows, error, allowed):
            source = "the drift" if self._baseline is None else "the baseline's noise"
            figures = f"{percent(error)}; {source} so far was {percent(allowed.drift)}"
            limit = percent(allowed.limit) + rule.doubt(error, precision, allowed)
            _diverged(item, "jump", f"a row is off by {figures}, the limit {limit}")
        elif error * rows.width**0.5 > 0.1 and rule.has_spike(*worst):
            _diverged(item, "spike", "one element is far off, while the rest of its row agrees")
        elif error * rows.width**0.5 > 2 and (channel := rule.stray_block(*worst)) is not None:
            _diverged(
                item, "spike", f"channels from {channel} on are far off, while most of their row agrees"
            )
        elif factor := rule.common_factor(rows, error, allowed):
            _diverged(
                item, "factor", f"B is about {factor:.3g} times A throughout, which drift does not cause"
            )
        else:
            item.suspect = error > rule.SUSPECT * allowed.limit

    def _precision(self, pair: Pair, rows: Rows) -> str | None:
        if (precision := rows.precision) is None:
            return None
        value = pair.a.value
        python_float = isinstance(value, Lazy) and value.from_python  # usually a tensor's .item()
        sums_rounded_weights = self._in_16_bits and names.is_lse(pair.key.name)
        for other in (
            pair.a.terms,
            pair.b.terms,
            self._options.precision,
            "float32" if python_float else None,
            "float16" if sums_rounded_weights else None,
        ):
            precision = coarser(precision, other) if other in FLOATS and precision and other else precision
        return precision

    def _drift_before(self, pair: Pair) -> float:
        """A baseline is measured from the nearer side, so that a fault in either cannot raise the floor."""
        stage = _stage(pair)
        if self._baseline is not None:
            third = self._baseline.get(pair.key)
            errors = [self._distance(Pair(own, third)) for own in (pair.a, pair.b)] if third else []
            known = [error for error in errors if error is not None]
            self.without_baseline += not known
            self._drift[stage] = max(self._drift[stage], min(known, default=0.0))
        return self._drift[stage]

    def _distance(self, pair: Pair) -> float | None:
        try:
            both = align(pair, self._options)
        except Mismatch:
            return None
        return Rows(both.a, both.b).measure().error if coarser(both.a.dtype, both.b.dtype) else 0.0


def percent(share: float) -> str:
    return f"{100 * share:.3g}%" if share >= 0.1 else f"{100 * share:.2g}%"


def _stage(pair: Pair) -> Any:
    call = pair.a.call
    return pair.key.step, call and call.plan


def _diverged(item: Comparison, reason: Reason, message: str) -> Comparison:
    item.status, item.reason, item.message = "diverged", reason, message
    return item
