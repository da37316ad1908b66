"""What checks work with: a case with its truth, and one backend's attempt at it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from checksame.backends import Contract
from checksame.backends.kernel import Backend, Output
from checksame.basics.tensors import bits, download
from checksame.judge.verdict import Judge, Measure, Peaks
from checksame.problem import Batch, Case, Tokens
from checksame.reference import Precision, Truth, expected


class NotApplicable(Exception):
    """The check says nothing about this backend on this case. The message says why."""


class CheckFailed(Exception):
    """Ends a check early with a fault, as if it had returned `measure`."""

    def __init__(self, measure: Measure) -> None:
        super().__init__(measure.fault)
        self.measure = measure


class Problem:
    """A case with its values and its reference, which all backends share. Each part is computed on demand."""

    def __init__(self, case: Case, device: torch.device, tokens: Tokens | None = None) -> None:
        self.case, self.device = case, device
        self._given = tokens
        self._truths: dict[Precision, Truth] = {}

    @cached_property
    def tokens(self) -> Tokens:
        return self._given or Tokens.generate(self.case, self.device)

    def truth(self, precision: Precision) -> Truth:
        if precision not in self._truths:
            self._truths[precision] = expected(self.case, self.tokens, precision)
        return self._truths[precision]

    def judge(self, contract: Contract) -> Judge:
        keys_alone = self.tokens.sinks is not None and not contract.lse_sinks
        cache = self.case.attention.cache
        return Judge(
            self._truth_without_sinks_in_lse if keys_alone else self.truth,
            self.case.qo_lens,
            contract.for_case(self.case),
            cache.quantised and not cache.integer_codes,
        )

    def _truth_without_sinks_in_lse(self, precision: Precision) -> Truth:
        plain = self._without_sinks.truth(precision)
        return replace(self.truth(precision), lse=plain.lse, lse_bound=plain.lse_bound)

    @cached_property
    def _without_sinks(self) -> "Problem":
        return Problem(self.case, self.device, replace(self.tokens, sinks=None))

    def batch(self, appended: bool = True) -> Batch:
        return Batch(self.case, tokens=self.tokens, appended=appended)

    def edited(self, **changes: Any) -> "Problem":
        """Return the problem of a changed case, with values and a reference of its own."""
        return Problem(self.case.edit(checks=(), tensors="", **changes), self.device)

    def rearranged(self, **changes: Any) -> "Problem":
        """Return the same call laid out otherwise in memory. `changes` must leave every value as it is."""
        other = Problem(replace(self.case, checks=(), **changes), self.device, self.tokens)
        other._truths = self._truths
        return other

    @cached_property
    def with_other_queries(self) -> "Problem":
        return Problem(self.case, self.device, self.tokens.with_other_queries(self.case))

    @cached_property
    def of_another_layer(self) -> "Problem":
        return Problem(self.case, self.device, self.tokens.of_another_layer(self.case))


@dataclass(frozen=True)
class Readings:
    """The few numbers by which a run passes the checks that it always gets."""

    output: Peaks
    lse: Peaks
    guards_intact: bool
    changed: list[str]  # the names of inputs
    wide_bound: bool  # the output may have passed by a bound that checks nothing


class Trial:
    """A backend's first run of a problem: the batch that it was given, and its output."""

    def __init__(
        self,
        problem: Problem,
        backend: Backend,
        batch: Batch | None = None,
        call: Callable[[Batch], Output] | None = None,
        watch_inputs: bool = True,
    ) -> None:
        self.problem, self.backend, self.contract = problem, backend, backend.contract
        self.batch = batch or problem.batch()
        self.out_dtype = self.batch.out_dtype
        self.inputs = self.batch.inputs() if watch_inputs else {}
        self.inputs_before = {name: tensor.clone() for name, tensor in self.inputs.items()}
        if call is None:
            backend.plan(self.batch)
        output = (call or backend.run)(self.batch)
        # A kernel may give the same buffer again in a later check.
        lse = None if output.lse is None else output.lse.clone()
        self.output = replace(output, out=output.out.clone(), lse=lse)

    @cached_property
    def judge(self) -> Judge:
        return self.problem.judge(self.contract)

    @cached_property
    def input_bits(self) -> dict[str, tuple[Tensor, Tensor]]:
        """Each watched input after and before the run."""
        current = self.batch.inputs() if self.inputs else {}
        now = current if self.problem.case.pointers else self.inputs  # pages are gathered anew
        return {name: (bits(now[name]), bits(x)) for name, x in self.inputs_before.items() if name in current}

    @cached_property
    def readings(self) -> Readings:
        """Take all readings in one transfer: on a shared GPU, each waits for the other processes' turns."""
        output, peaks, flags = self.output, [], {}
        if output.out.numel():
            precision = self.judge.declared.precision
            peaks += self.judge.compare_output(output.out, precision).peaks()
            if output.lse is not None:
                peaks += self.judge.compare_lse(output.lse, precision).peaks()
            if self.inputs:  # it is asked only of a case's own run
                flags["wide"] = self.judge.has_wide_bound(precision)
        if output.guards is not None:
            flags["intact"] = output.guards.float().isnan().all()
        changes = [(after != before).any() for after, before in self.input_bits.values()]
        numbers, answers = download(peaks, [*flags.values(), *changes])
        read = dict(zip([*flags, *self.input_bits], map(bool, answers), strict=True))
        changed = [name for name in self.input_bits if read[name]]
        return Readings(numbers[:2], numbers[2:], read.get("intact", True), changed, read.get("wide", True))
