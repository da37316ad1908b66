"""Holds a tensor to the truth and its bounds, and says where it departs."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from checksame.basics.tensors import ragged
from checksame.checks.results import Measure
from checksame.checks.trial import Problem
from checksame.judge.explain.words import spans
from checksame.problem import Case
from checksame.problem.describe import count
from checksame.reference import Precision, Truth


@dataclass(frozen=True)
class Comparison:
    """float64 [queries, q_heads] or [queries, q_heads, v_dim]."""

    got: Tensor
    want: Tensor
    bound: Tensor

    def errors(self) -> Tensor:
        """Equal infinities differ by 0, and NaN by infinity."""
        errors = (self.got - self.want).abs_().nan_to_num_(nan=math.inf, posinf=math.inf)
        return errors.masked_fill_(self.got == self.want, 0)

    def largest(self) -> tuple[float, float]:
        """The share of the bound, and the error. One transfer from the device."""
        errors = self.errors()
        error = errors.max()
        share, largest = torch.stack([errors.div_(self.bound).max(), error]).tolist()
        return share, largest


def judge(
    problem: Problem, precision: Precision, what: str, compare: Callable[[Truth], Comparison]
) -> Measure:
    """An excess that 16-bit scores would explain is lower precision, and not yet a fault."""
    return judge_at(problem.case, precision, what, lambda level: compare(problem.truth(level)))


def judge_at(
    case: Case, precision: Precision, what: str, compare: Callable[[Precision], Comparison]
) -> Measure:
    comparison = compare(precision)
    share, error = comparison.largest()
    if share <= 1:
        return Measure(share=share, error=error)
    measure = Measure(_explain(case, what, comparison), share, error)
    if precision == "fp32" and math.isfinite(share):
        wider, _ = compare("low").largest()
        if wider <= 1:
            return replace(measure, share=wider, lower_precision=True)
    return measure


def _named(noun: str, numbers: list[int]) -> str:
    return f"{noun}{'s' * (len(numbers) > 1)} {spans(numbers)}"


def _explain(case: Case, what: str, comparison: Comparison) -> str:
    shares = (comparison.errors() / comparison.bound).nan_to_num_(nan=math.inf, posinf=math.inf)
    wrong = (shares > 1).reshape(*shares.shape[:2], -1)
    request, row = ragged(case.qo_lens)
    queries = wrong.flatten(1).any(1).cpu().numpy()
    requests = sorted(set(request[queries].tolist()))
    where = "; ".join(
        f"{_named('row', row[queries & (request == r)].tolist())} of request {r}" for r in requests[:2]
    )
    if len(requests) > 2:
        where += f"; and in {_named('request', requests[2:])}"
    heads = wrong.any(2).any(0).nonzero().flatten().tolist()
    if len(heads) < case.q_heads:
        where += f" ({_named('head', heads)} of {case.q_heads})"

    extent = f"{int(wrong.sum())} of {count(wrong.numel(), 'element')}"
    if nans := int(comparison.got.isnan().sum()):
        extent += f", {nans} of them NaN"
    place = tuple(int(i) for i in torch.unravel_index(shares.argmax().cpu(), shares.shape))
    got, want, bound = (float(x[place]) for x in (comparison.got, comparison.want, comparison.bound))
    worst = f"request {request[place[0]]}, row {row[place[0]]}, head {place[1]}"
    worst += f", channel {place[2]}" if len(place) > 2 else ""
    times = f", {float(shares[place]):.3g} times the bound" if math.isfinite(shares[place]) else ""
    return (
        f"the {what} is wrong in {where}: {extent}\n"
        f"worst at {worst}: {got:.6g}, expected {want:.6g} within {bound:.2g}{times}"
    )
