"""Holds one result to the truth, and raises with the explanation."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NoReturn

import torch
from torch import Tensor

from checksame.backends import Contract
from checksame.checks.compare import Comparison, judge_at
from checksame.dumps.replay.beneath import fault_beneath
from checksame.judge.explain import Evidence, explain_tensors
from checksame.judge.explain.scene import widen
from checksame.judge.explain.suspect import Suspect, output_shares, rounding_in, truth_of
from checksame.problem import Case
from checksame.reference import Precision, Truth

__tracebackhide__ = True
_LOW = '16-bit scores would explain this; pass precision="low" if they are meant'


class WrongAttention(AssertionError):
    """A result lies outside its bounds. The message says where, and what the kernel did instead."""


class LowerPrecisionWarning(UserWarning):
    """A result is only within the wider bound for 16-bit scores."""


def results(
    out: Any, lse: Any, shape: Sequence[int], device: torch.device, contract: Contract
) -> tuple[Tensor, Tensor | None]:
    """The output, and the LSE in base e, on the inputs' device. `out` may be the pair."""
    if isinstance(out, tuple | list) and len(out) == 2 and lse is None:
        out, lse = out
    out = _result("output", out, shape, device)
    if lse is None:
        return out, None
    return out, _result("LSE", lse, shape[:2], device).double() * (
        math.log(2) if contract.lse_base == "2" else 1
    )


def _result(what: str, value: Any, shape: Sequence[int], device: torch.device) -> Tensor:
    if not (isinstance(value, Tensor) and value.is_floating_point()):
        kind = value.dtype if isinstance(value, Tensor) else type(value).__name__
        raise WrongAttention(f"the {what} is {kind}, not a floating-point tensor")
    if list(value.shape) != list(shape):
        axes = ", ".join(("queries", "q_heads", "v_dim")[: len(shape)])
        raise WrongAttention(f"the {what} has shape {list(value.shape)}, expected [{axes}] = {list(shape)}")
    return value.detach().to(device)


@torch.no_grad()
def hold(case: Case, evidence: Evidence, strict: bool, title: str, hints: Sequence[str] = ()) -> float:
    """Gives the output's largest error as a share of its bound. `case` only names rows and heads."""

    def at(precision: Precision) -> Evidence:
        return replace(evidence, rounding=replace(rounding_in(evidence), precision=precision))

    @cache
    def truth(precision: Precision) -> Truth:
        return truth_of(at(precision))

    def of_output(precision: Precision) -> Comparison:
        return _comparison(evidence.out, truth(precision).out, truth(precision).out_bound, truth(precision))

    def of_lse(precision: Precision) -> Comparison:
        assert evidence.lse is not None
        return _comparison(evidence.lse, truth(precision).lse, truth(precision).lse_bound, truth(precision))

    def fail(fault: str, *more: str) -> NoReturn:
        raise WrongAttention("\n  ".join([title, *fault.split("\n"), *more, *hints]))

    declared = rounding_in(evidence).precision
    output = judge_at(case, declared, "output", of_output)
    if output.fault and not output.lower_precision:
        fail(output.fault, *_explanation(evidence, at("low")))
    if output.fault:  # the wider bound may also cover a lost key
        largest = output_shares(evidence, truth(declared), evidence.out)
        if found := fault_beneath(Suspect(evidence, truth(declared), largest)):
            fail(output.fault, *found.lines)
    lse = None if evidence.lse is None else judge_at(case, declared, "LSE", of_lse)
    if lse and lse.fault and not lse.lower_precision:
        fail(lse.fault, *_explanation(at("low") if output.fault else evidence))
    if excess := output.fault or (lse and lse.fault):
        if strict:
            fail(excess, _LOW)
        warnings.warn(f"past the bound for fp32 scores: {_LOW}", LowerPrecisionWarning, stacklevel=4)
    return output.share or 0.0


def _comparison(got: Tensor, want: Tensor, bound: Tensor, truth: Truth) -> Comparison:
    """Rows that see no key are left out: kernels differ on them by design."""
    got, empty = widen(got).clone(), torch.from_numpy(truth.empty_rows).to(want.device)
    got[empty] = want[empty]
    return Comparison(got, want, bound)


def _explanation(*levels: Evidence) -> tuple[str, ...]:
    """The first that finds a cause; a kernel may have a fault, and 16-bit scores as well."""
    first: tuple[str, ...] = ()
    for found in filter(None, map(explain_tensors, levels)):
        if found.cause != "unexplained":
            return found.lines
        first = first or found.lines
    return first
