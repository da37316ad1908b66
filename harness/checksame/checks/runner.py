"""Runs cases on backends. Cases go in and plain results come out; no tensor crosses this boundary."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from checksame.backends.kernel import Backend
from checksame.backends.registry import choose_device, resolve
from checksame.checks.attempt import attempt
from checksame.checks.known import KnownFault, load_faults
from checksame.checks.results import BackendInfo, CaseResult, Result
from checksame.checks.table import checks_of
from checksame.checks.trial import Problem
from checksame.problem import Case
from checksame.problem.size import require_room


class Runner:
    """`backends` are names, `file.py:function` and the like, or functions and classes; none means all."""

    def __init__(
        self,
        backends: Sequence[Any] = (),
        device: str | None = None,
        *,
        strict: bool = False,
        known: Sequence[KnownFault] | None = None,
    ) -> None:
        self.device = choose_device(device)
        self.strict = strict
        self.known = load_faults() if known is None else known
        roster = resolve(backends, self.device)
        self._backends = roster.backends
        self.backends = [BackendInfo(b.name, b.version, b.contract) for b in roster.backends]
        self.unavailable = roster.unavailable
        self.device_name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "CPU"
        self.broken = ""  # why no more cases can run: after an illegal access, CUDA refuses the whole process

    def admit(self, case: Case) -> None:
        """Raises ChecksameError if the case cannot be run here."""
        checks_of(case)
        require_room(case, self.device)

    def run(self, case: Case, only: Collection[str] | None = None, differences: bool = False) -> CaseResult:
        problem: Problem | None = None
        results: dict[str, Result] = {}
        outputs: dict[str, Tensor] = {}
        for backend in self._backends:
            if only is not None and backend.name not in only:
                continue
            if self.broken:
                results[backend.name] = Result(backend.name, "unavailable", self.broken)
            elif refusal := backend.contract.refusal(case):
                results[backend.name] = Result(backend.name, "unsupported", refusal)
            else:
                problem = problem or Problem(case, self.device)
                result, trial = attempt(problem, backend, self.strict)
                results[backend.name] = self._after_failure(result, backend) if result.finding else result
                if differences and trial and not self.broken:
                    outputs[backend.name] = trial.output.out
        return CaseResult(case, results, {} if self.broken or not problem else _differences(problem, outputs))

    def _after_failure(self, result: Result, backend: Backend) -> Result:
        if self.device.type == "cuda":
            try:
                torch.ones(1, device=self.device).item()
            except RuntimeError:
                self.broken = f"{backend.name} left the GPU unusable for this process"
                return result
        for fault in self.known:
            if result.finding and fault.matches(result.finding, backend.version):
                return replace(result, outcome="known", finding=replace(result.finding, known=fault.title))
        return result


def _differences(problem: Problem, outputs: dict[str, Tensor]) -> dict[tuple[str, str], float]:
    """Over the rows that see a key; backends may differ on the others."""
    if len(outputs) < 2:
        return {}
    empty = torch.from_numpy(problem.truth("fp32").empty_rows).to(problem.device)
    pairs = list(combinations(outputs, 2))
    largest = [
        (outputs[a].float() - outputs[b].float()).abs_().index_fill_(0, empty, 0).max() for a, b in pairs
    ]
    return dict(zip(pairs, torch.stack(largest).nan_to_num(math.inf, math.inf).tolist(), strict=True))
