"""What checks work with: a case with its truth, and one backend's attempt at it."""

from functools import cached_property

import torch

from checksame.backends.kernel import Backend, Output
from checksame.problem import Batch, Case, Tokens
from checksame.reference import Precision, Truth, expected


class NotApplicable(Exception):
    """The check says nothing about this backend on this case. The message says why."""


class Problem:
    """Shared by all backends. Each part is computed when the first of them needs it."""

    def __init__(self, case: Case, device: torch.device, tokens: Tokens | None = None) -> None:
        self.case, self.device = case, device
        self.tokens = tokens or Tokens.generate(case, device)
        self._truths: dict[Precision, Truth] = {}

    def truth(self, precision: Precision) -> Truth:
        if precision not in self._truths:
            self._truths[precision] = expected(self.case, self.tokens, precision)
        return self._truths[precision]

    def batch(self, appended: bool = True) -> Batch:
        return Batch(self.case, tokens=self.tokens, appended=appended)

    @cached_property
    def with_other_queries(self) -> "Problem":
        return Problem(self.case, self.device, self.tokens.with_other_queries(self.case))


class Trial:
    """The backend has planned and run `batch`, and gave `output`."""

    def __init__(self, problem: Problem, backend: Backend) -> None:
        self.problem, self.backend, self.contract = problem, backend, backend.contract
        self.batch = problem.batch()
        backend.plan(self.batch)
        output = backend.run(self.batch)
        # A kernel may give the same buffer again in a later check.
        self.output = Output(output.out.clone(), None if output.lse is None else output.lse.clone())
