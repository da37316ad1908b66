"""What the assertions share: checking the result's form, and raising with the judge's explanation."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from checksame.backends import Contract
from checksame.backends.kernel import KernelError, real_rows
from checksame.judge.explain import Evidence
from checksame.judge.lse_conventions import natural_lse
from checksame.judge.tensors import cached_truth, judge_tensors

__tracebackhide__ = True
_LOW = '16-bit scores would explain this; pass precision="low" if they are meant'
_SMALLER = "use assert_backend, which reruns such a case with equal scores, or test with smaller scores"


class WrongAttention(AssertionError):
    """A result lies outside its bounds. The message says where, and what the kernel did instead."""


class LowerPrecisionWarning(UserWarning):
    """A result is only within the wider bound for 16-bit scores."""


def results(
    out: Any,
    lse: Any,
    shape: Sequence[int],
    device: torch.device,
    contract: Contract,
    sinks: Tensor | None,
    padding: int = 0,
) -> tuple[Tensor, Tensor | None]:
    """Return the output and the LSE as the reference has them. `out` may be the pair (out, lse)."""
    if isinstance(out, tuple | list) and len(out) == 2 and lse is None:
        out, lse = out
    out = _result("output", out, shape, device, padding)
    if lse is None:
        return out, None
    return out, natural_lse(_result("LSE", lse, shape[:2], device, padding), contract, sinks)


def _result(what: str, value: Any, shape: Sequence[int], device: torch.device, padding: int) -> Tensor:
    try:
        return real_rows(what, value, shape, shape[0] - padding, device)
    except KernelError as error:
        raise WrongAttention(str(error)) from None


def require_right(evidence: Evidence, strict: bool, title: str, hints: Sequence[str] = ()) -> float:
    """Raise WrongAttention unless the result is in bounds. Return the output's largest error / bound."""
    ruling = judge_tensors(evidence, truth := cached_truth(evidence))
    worst = max(filter(None, (ruling.output, ruling.lse)), key=lambda measure: measure.severity[:2])
    if worst.fault and (worst.wrong or strict):
        more = ruling.explanation.lines if ruling.explanation else (_LOW,)
        raise WrongAttention("\n  ".join([title, *worst.fault.split("\n"), *more, *hints]))
    if ruling.unchecked:
        raise WrongAttention("\n  ".join([title, *ruling.unchecked.split("\n"), _SMALLER, *hints]))
    if truth(evidence.rounding.precision).sees_no_key:
        warnings.warn(f"nothing was compared, since no query sees a key: {title}", stacklevel=3)
    if worst.lower_precision:
        warnings.warn(f"past the bound for fp32 scores: {_LOW}", LowerPrecisionWarning, stacklevel=3)
    return ruling.output.share or 0.0
