"""Tracks how far two runs have drifted apart by rounding, and sets the next tensor's limits from that."""

import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Any

from checksame.dumps import names
from checksame.dumps.compare.rows import Measure
from checksame.dumps.dtypes import FLOATS
from checksame.dumps.entries import Key

# The row error that counts as rounding: 8 roundoffs in 16 bits. Wider types lose more to the order of their
# sums than to one rounding, and fp8 only stores what was computed more precisely.
_ROUNDING = {"float64": 2.0**-40, "float32": 2.0**-15, "float16": 2.0**-8, "bfloat16": 2.0**-5}
UNRELATED = 0.75  # an unrelated or zeroed row has an error of 1 or more
_OVER_ROUNDING = 4
WORST_GROWTH, TYPICAL_GROWTH = 5, 3  # from one tensor to the next: of the worst row, and of the median row
FEW_ROWS = 8  # the median of fewer may be a row from the tail


@dataclass(frozen=True, slots=True)
class Allowance:
    """The limits for one pair of tensors. All are relative errors of a row."""

    rounding: float
    limit: float  # for the worst row
    drift: float  # the worst row so far
    typical_limit: float  # for the median row
    typical_drift: float
    factor_limit: float  # for a factor that all rows share
    roundoff: float
    ceiling: float = UNRELATED
    slack: float = 0.0  # the error that large attention scores account for
    source: str = "the drift"

    def widened(self, error: float) -> "Allowance":
        """Return the limits for a tensor whose inputs are off by `error`, for a reason that is no fault."""
        limits = (max(own, WORST_GROWTH * error) for own in (self.limit, self.typical_limit, self.ceiling))
        return replace(self, limit=next(limits), typical_limit=next(limits), ceiling=next(limits))


@dataclass(slots=True)
class _Noise:
    worst: float = 0.0
    typical: float = 0.0

    def add(self, found: Measure) -> None:
        self.worst, self.typical = max(self.worst, found.error), max(self.typical, found.typical)


@dataclass(slots=True)
class _Step(_Noise):
    layer: int | None = None  # of the latest tensor; -1 before the layers
    worst_share: float | None = None  # where the worst row so far lay
    explained: float = 0.0  # the largest error whose cause is known, and is no fault
    operands: dict[str, tuple[float, float]] = field(default_factory=dict)  # of q and k: RMS, typical error


def rounding_of(precision: str) -> float:
    return _ROUNDING.get(precision) or FLOATS[precision].roundoff


def by_baseline(precision: str, noise: float) -> Allowance:
    """Return error limits from the noise measured against a baseline run, allowing one rounding more."""
    rounding, roundoff = rounding_of(precision), FLOATS[precision].roundoff
    least = roundoff if precision in ("float16", "bfloat16") else rounding
    limit = max(min(max(_OVER_ROUNDING * least, WORST_GROWTH * noise), UNRELATED), 1.25 * noise)
    factor_limit = max(rounding, WORST_GROWTH * noise)
    return Allowance(
        rounding, limit, noise, limit, noise, factor_limit, roundoff, source="the baseline's noise"
    )


class Drift:
    """The errors seen so far: in each step, and in each tensor through the steps."""

    def __init__(self, layer_by_layer: bool) -> None:
        self._layer_by_layer = layer_by_layer
        self._steps: dict[Any, _Step] = defaultdict(_Step)
        self._tensors: dict[tuple, _Noise] = defaultdict(_Noise)

    def worst(self, stage: Any) -> float:
        return self._steps[stage].worst

    def allowance(self, stage: Any, key: Key, precision: str, found: Measure) -> Allowance:
        step, own = self._steps[stage], self._tensors[key[1:]]
        rounding, roundoff = rounding_of(precision), FLOATS[precision].roundoff
        slack = self._amplified(step, key, roundoff)
        excused = max(slack, WORST_GROWTH * step.explained)
        limit = max(_OVER_ROUNDING * rounding, WORST_GROWTH * step.worst, 2 * own.worst, slack)
        # A single token can be ill-conditioned. If it has drifted all along, it may end up unrelated.
        same_token = found.worst_share == step.worst_share and found.differing_rows >= FEW_ROWS
        ceiling = math.inf if same_token else max(UNRELATED, excused, 2 * own.worst)
        # Drift in layers that were not dumped is unknown, so the least noise is assumed only without a gap.
        no_gap = key.layer is not None and step.layer is not None and key.layer <= step.layer + 1
        seen = max(step.typical, own.worst if found.differing_rows < FEW_ROWS else own.typical)
        noise = max(seen, rounding / 4 if no_gap or self._layer_by_layer else rounding, 2 * roundoff)
        luck = max(found.differing_rows, 1) ** -0.5  # how far the median of so many rows may stray
        # A softmax scale that is rounded to 16 bits sharpens every row alike, which gives a small factor.
        least_factor = rounding if names.is_attention_result(key.name) else 2 * roundoff
        # A norm's weights can shrink the few huge channels that made its input's error look small.
        growth = WORST_GROWTH if names.is_norm(key.name) else TYPICAL_GROWTH
        return Allowance(
            rounding,
            limit=min(limit, ceiling),
            drift=step.worst,
            typical_limit=min(max((growth + luck) * noise, slack), max(UNRELATED / 2, excused)),
            typical_drift=seen,
            factor_limit=max((0.5 + 1.5 * luck) * noise, least_factor),
            roundoff=roundoff,
            ceiling=ceiling,
            slack=slack,
        )

    @staticmethod
    def _amplified(step: _Step, key: Key, roundoff: float) -> float:
        """Return the error that the softmax can make of the noise in this layer's queries and keys.

        A relative error e in q and k moves a score by about e * rms(q) * rms(k), whatever the head's size,
        and moves each weight by that share of itself.
        """
        if key.layer != step.layer or len(step.operands) < 2 or not names.is_attention_result(key.name):
            return 0.0
        (q, q_error), (k, k_error) = step.operands.values()
        return q * k * max(roundoff, q_error, k_error)

    def add(self, stage: Any, key: Key, found: Measure, rms: float = 0.0, remember: bool = True) -> None:
        """Count a tensor that passed. `rms` is needed for queries and keys only."""
        step = self._steps[stage]
        step.worst_share = found.worst_share if found.error > step.worst else step.worst_share
        step.add(found)
        if key.layer not in (None, step.layer):
            step.operands.clear()
        if key.layer is not None or step.layer is None:
            step.layer = -1 if key.layer is None else key.layer
        for operand in names.attention_operand(key.name):
            step.operands[operand] = rms, found.typical
        if remember:
            self._tensors[key[1:]].add(found)

    def explain(self, stage: Any, error: float) -> None:
        """Note that an error this large is no fault, so that what follows from it is not one either."""
        self._steps[stage].explained = max(self._steps[stage].explained, error)
