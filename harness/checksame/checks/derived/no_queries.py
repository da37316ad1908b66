"""Check that a batch without any query gives an empty output, as on an idle data-parallel rank.

A backend that declares `no_queries` but not `idle_batches` may refuse such a batch with an ordinary error.
"""

from dataclasses import fields, replace

import torch

from checksame.backends import Unsupported
from checksame.backends.kernel import KernelError
from checksame.checks import guards, inputs
from checksame.checks.trial import NotApplicable, Problem, Trial
from checksame.errors import ChecksameError
from checksame.judge.verdict import Measure
from checksame.problem import Case


class _IdleCase(Case):
    """A case without a query. It has no result to judge, so only this check builds one."""

    def _validate_together(self) -> None:
        """Skip validation, which asks for a query. All else comes from a valid case."""


def check(trial: Trial) -> Measure:
    """Run the case's requests without their queries, and then without their keys too."""
    case = trial.problem.case
    if not (trial.contract.idle_batches or trial.contract.no_queries):
        raise NotApplicable("declares neither idle_batches nor no_queries")
    same = _IdleCase(**{item.name: getattr(case, item.name) for item in fields(Case)})
    calls = {
        "no query": tuple(replace(r, queries=0) for r in case.requests),
        "no query and no key": tuple(replace(r, queries=0, keys=0, prefix=0) for r in case.requests),
    }
    declined = []
    for what, requests in calls.items():
        idle = same.edit(requests=requests, checks=(), steps=(), serving=None, tensors="")
        try:
            if refusal := replace(trial.contract, no_queries=True).refusal(idle):
                raise Unsupported(refusal)
            fault = _fault(Trial(Problem(idle, trial.problem.device), trial.backend))
        except (Unsupported, ChecksameError) as error:  # a `declines` may divide by the number of queries
            declined.append(str(error))
            continue
        except KernelError as error:
            if not (trial.contract.idle_batches or _is_no_refusal(error, trial)):
                declined.append(str(error))
                continue
            fault = str(error)
        if fault:
            return Measure(f"in a batch with {what} at all, {fault}")
    if len(declined) == len(calls):
        raise NotApplicable(declined[0])
    return Measure()


def _is_no_refusal(error: KernelError, trial: Trial) -> bool:
    """Return whether the kernel divided by zero, or left the GPU unusable."""
    if trial.problem.device.type == "cuda":
        try:
            torch.cuda.synchronize(trial.problem.device)
        except RuntimeError:
            return True
    return isinstance(error.__cause__, ArithmeticError)


def _fault(run: Trial) -> str | None:
    return guards.stray_writes(run) or inputs.check(run).fault
