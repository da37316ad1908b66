"""Compares pairs one after another in execution order, carrying the drift along."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from checksame.dumps import names
from checksame.dumps.compare import rule
from checksame.dumps.compare.drift import UNRELATED, Allowance, Drift, by_baseline, rounding_of
from checksame.dumps.compare.results import Comparison, Reason
from checksame.dumps.compare.routing import Routing
from checksame.dumps.compare.rows import Measure, Rows
from checksame.dumps.dtypes import FLOATS, FP8, coarser
from checksame.dumps.entries import Entry, Key
from checksame.dumps.options import Options
from checksame.dumps.pair.aligned import Mismatch, align
from checksame.dumps.pair.caches import unused_slots
from checksame.dumps.pair.pairing import Pair, Pairing
from checksame.dumps.tensors import Lazy

_ENCODER = "encoder"  # a stage that lasts through all steps


class Comparer:
    def __init__(
        self,
        options: Options,
        pairing: Pairing,
        baseline: dict[Key, Entry] | None,
        cleared: Callable[[Comparison], bool],
    ) -> None:
        """Set up the drift and routing state for comparing the pairs of `pairing`.

        `cleared` says whether recomputing its attention call shows that a pair over its limits is no fault.
        """
        self._options, self._baseline, self._cleared = options, baseline, cleared
        types = {entry.dtype for pair in pairing.pairs for entry in (pair.a, pair.b)}
        self._in_16_bits = bool(types & {"bfloat16", "float16"})
        self._layer_by_layer = pairing.layer_by_layer
        crosses = any(names.is_cross_attention(pair.key.name) for pair in pairing.pairs)
        self._encoder_apart = crosses and not pairing.layer_by_layer
        self.routing = Routing.of(pairing)
        self._drift = Drift(pairing.layer_by_layer)
        self._forks, self._sound = pairing.forks, True  # until a pair diverges
        self._latest_precision: str | None = None
        self._baseline_noise: dict[Any, float] = defaultdict(float)
        self.without_baseline = 0

    def compare(self, pair: Pair) -> Comparison:
        wide_flip = self.routing.visit(pair) if self.routing else None
        if wide_flip:
            item = _diverged(self._compare(pair), "unequal", wide_flip)
        elif self.routing and not pair.a.is_float and not self._options.tolerance(pair.key.name, pair.a.file):
            item = self._compare(_without(pair, [*self.routing.reach.flipped, *self._forked_by_flips(pair)]))
        else:
            item = self._compare(pair)
        self._sound &= item.status != "diverged"
        return item

    def _forked_by_flips(self, pair: Pair) -> list[int]:
        """Mark the token forks that expert flips explain as near ties, and return all near-tie forks' tokens.

        A flip explains a fork if it moved that token's logits, and those stayed within their limits.
        """
        if self.routing and self._sound and names.is_token_ids(pair.key.name):
            for at, fork in enumerate(self._forks):
                if (
                    fork.greedy
                    and fork.step == pair.key.step
                    and self.routing.reach.has_reached(fork.request)
                ):
                    self._forks[at] = replace(fork, near_tie=True)
        return [fork.token for fork in self._forks if fork.near_tie]

    def _compare(self, pair: Pair) -> Comparison:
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
        tokens = _row_tokens(pair.a, rows) if self.routing and self.routing.watching else None
        found = rows.measure(keep_errors=tokens is not None)
        item.error, item.nans = found.error, found.nans
        item.first_nan = None if found.first_nan is None else both.index(found.first_nan)
        self._measure_baseline(pair)
        if not found.equal:
            found = self._judge(item, rows, found, tokens)
        if item.status != "diverged" and pair.a.is_float and item.elements:
            rms = rows.rms if names.attention_operand(pair.key.name) else 0.0
            # A near miss is not remembered, or a fault could creep up from step to step.
            self._drift.add(self._stage(pair), pair.key, found, rms, remember=not item.suspect)
        return item

    def _judge(self, item: Comparison, rows: Rows, found: Measure, tokens: np.ndarray | None) -> Measure:
        """Set the item's status, and return the part of `found` that counts as drift."""
        precision = item.precision = self._precision(item.pair, rows)
        if precision is None:
            item.error = None
            _diverged(item, "unequal", "integers differ")
            return found
        item.tolerance = self._options.tolerance(item.key.name, item.pair.a.file)
        item.status = "rounding" if found.error <= rounding_of(precision) else "drifted"
        if item.tolerance is None:
            item.allowance = self._allowance(item.pair, precision, found)
        if found.first_unshared is not None:
            _diverged(item, "non-finite", "NaN or infinity that the other side lacks")
        elif item.tolerance is None:
            return self._by_rule(item, rows, found, tokens)
        elif item.tolerance == (0, 0):
            _diverged(item, "unequal", "the values are not exactly equal")
        elif rule.any_outside(rows, item.tolerance):
            _diverged(item, "tolerance", "outside rtol {:g}, atol {:g}".format(*item.tolerance))
        return found

    def _allowance(self, pair: Pair, precision: str, found: Measure) -> Allowance:
        if self._baseline is not None:
            return by_baseline(precision, self._baseline_noise[self._stage(pair)])
        stages = [self._stage(pair)]
        if self._encoder_apart and names.is_cross_attention(pair.key.name):
            stages.append(_ENCODER)
        each = (self._drift.allowance(stage, pair.key, precision, found) for stage in stages)
        allowed = max(each, key=lambda allowed: (allowed.limit, allowed.typical_limit))
        if allowed.drift > UNRELATED / 2 and names.is_attention_weights(pair.key.name, pair.a.shape):
            return replace(allowed, limit=2.0, ceiling=2.0)  # any row: a sharp head may pick another key
        return allowed

    def _by_rule(self, item: Comparison, rows: Rows, found: Measure, tokens: np.ndarray | None) -> Measure:
        assert item.allowance
        assert item.precision
        pair, allowed, routing = item.pair, item.allowance, self.routing
        if routing and tokens is not None:
            routing.confirm(tokens, found.errors, max(allowed.drift, allowed.roundoff))
            carried = routing.reach.carried(tokens)
            if (reached := carried.worst > 0).any():
                whole, found = found, found.of_rows(~reached, rows.width)
                allowed = item.allowance = self._allowance(pair, item.precision, found)
                item.pair = _without(pair, tokens[reached].tolist())
                if not self._fails(item, rule.fault_in(rows, found, allowed)):
                    item.pair = _without(pair, list(routing.reach.flipped))
                    self._fails(item, rule.fault_in_reached(rows, whole, carried, allowed))
                if item.status != "diverged":
                    item.pair = pair
                    if rule.hides_everything(whole, carried):
                        item.blind = "expert flips have reached every row, and can hide a fault"
                if not self._layer_by_layer:
                    routing.reach.add(pair.key, tokens[reached], whole.errors[reached])
                return found
        elif routing and routing.reaches(pair.key):  # but its rows are not known tokens, as a cache's are not
            item.allowance = allowed.widened(routing.reach.largest)
            self._fails(item, rule.fault_in(rows, found, item.allowance))
            return Measure()
        fault = rule.fault_in(rows, found, allowed)
        if self._fails(item, fault):
            return found
        if fault or found.error <= allowed.slack or found.error > UNRELATED:
            self._drift.explain(self._stage(pair), found.error)
        item.suspect = not fault and found.error > rule.SUSPECT * allowed.limit > rule.SUSPECT * allowed.slack
        if allowed.slack > found.error > UNRELATED / 2:
            item.blind = "rounding in huge attention scores can hide a fault"
        elif found.error > UNRELATED and not fault:
            item.blind = "drift has left a token's rows unrelated, and can hide a fault"
        return found

    def _fails(self, item: Comparison, fault: rule.Fault | None) -> bool:
        if fault and not self._cleared(item):
            _diverged(item, fault.reason, fault.message + _doubt(item))
            item.limit_broken = fault.limit
        return item.status == "diverged"

    def _precision(self, pair: Pair, rows: Rows) -> str | None:
        """Return the coarsest type that the values were computed in, or None for whole numbers."""
        if (precision := rows.precision) is None or rows.holds_integers:
            return None
        if names.is_token_ids(pair.key.name) and not any((x % 1).any() for x in rows.a.pieces()):
            return None  # ids that were saved as floats
        value = pair.a.value
        python_float = isinstance(value, Lazy) and value.from_python  # usually a tensor's .item()
        sums_rounded_weights = self._in_16_bits and names.is_lse(pair.key.name)
        for other in (
            pair.a.terms,
            pair.b.terms,
            self._options.precision,
            "float32" if python_float else None,
            "float16" if sums_rounded_weights else None,
            # Routers, and some residual streams, are fp32 in a model of 16 bits.
            self._latest_precision if not sums_rounded_weights and self._drifted(pair, precision) else None,
        ):
            precision = coarser(precision, other) if other in FLOATS and precision and other else precision
        self._latest_precision = precision if precision not in FP8 else self._latest_precision
        return precision

    def _drifted(self, pair: Pair, precision: str | None) -> bool:
        """Return whether the step has already drifted further than this type's rounding."""
        return bool(precision and self._drift.worst(self._stage(pair)) > rounding_of(precision))

    def _stage(self, pair: Pair) -> Any:
        """Return what the pair shares its drift with: its step, or its logged plan, or only its layer.

        An encoder drifts on its own, and that reaches the decoder only through cross-attention.
        """
        if self._encoder_apart and names.is_from_encoder(pair.key.name):
            return _ENCODER
        call = pair.a.call
        return pair.key.step, pair.key.layer if self._layer_by_layer else call and call.plan

    def _measure_baseline(self, pair: Pair) -> None:
        """Measure the baseline against the nearer side, so that a fault in either cannot raise the limit."""
        if self._baseline is None:
            return
        third, stage = self._baseline.get(pair.key), self._stage(pair)
        sides = (pair.a, replace(pair.b, left_out=pair.a.left_out)) if third else ()
        known = [error for own in sides if third and (error := self._distance(Pair(own, third))) is not None]
        self.without_baseline += not known
        self._baseline_noise[stage] = max(self._baseline_noise[stage], min(known, default=0.0))

    def _distance(self, pair: Pair) -> float | None:
        try:
            both = align(pair, self._options)
        except Mismatch:
            return None
        return Rows(both.a, both.b).measure().error if coarser(both.a.dtype, both.b.dtype) else 0.0


def _row_tokens(entry: Entry, rows: Rows) -> np.ndarray | None:
    """Return the token of each row, or None if that is unknown or a slice was taken."""
    tokens = entry.tokens
    if tokens is None or not entry.is_float or tokens.shape[-1] != 1 or np.prod(entry.shape) != rows.size:
        return None
    if not rows.size or entry.shape[-1] % rows.width:
        return None
    return np.broadcast_to(tokens, (*entry.shape[:-1], entry.shape[-1] // rows.width)).ravel()


def _without(pair: Pair, tokens: list[int]) -> Pair:
    if not tokens or pair.a.tokens is None:
        return pair
    return Pair(replace(pair.a, left_out=np.isin(pair.a.tokens, [-1, *tokens])), pair.b)


def _doubt(item: Comparison) -> str:
    """Say what else than a fault could have put this pair over its limit."""
    error, allowed, name = item.error or 0.0, item.allowance, item.key.name
    assert allowed
    if item.precision == "float32" and error <= rounding_of("bfloat16"):
        return " (for fp32; if it was computed in 16 bits, give --precision)"
    if allowed.limit == allowed.ceiling:
        return " (after so much drift, a right backend can do that: only recomputing the call tells)"
    if error < UNRELATED / 4 and not (allowed.slack or item.pair.a.sites) and names.is_attention_result(name):
        return " (very large attention scores can do that too: dump q and k to tell)"
    return ""


def _diverged(item: Comparison, reason: Reason, message: str) -> Comparison:
    item.status, item.reason, item.message = "diverged", reason, message
    return item
