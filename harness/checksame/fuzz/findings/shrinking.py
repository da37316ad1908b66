"""Makes a failing case small, within a time budget, by edits that leave all other values as they were."""

import time
from collections.abc import Iterator
from dataclasses import replace

from checksame.backends import Contract
from checksame.checks import Finding
from checksame.fuzz.findings import edits
from checksame.problem import Case, CaseError
from checksame.running.runner import Runner

_RUNS = 5  # to tell a failure that comes and goes
_ONE_RESULT = ("output", "lse")


def kind_of(finding: Finding) -> str:
    """Return the finding's kind. A wrong LSE counts as a wrong output, since one fault often causes both."""
    return "output" if finding.kind in _ONE_RESULT else finding.kind


class Shrinker:
    """Shrinks one finding. `best` is always an observed failure, so shrinking may stop at any time."""

    def __init__(self, runner: Runner, finding: Finding, contract: Contract, seconds: float) -> None:
        self.best = finding
        self._runner, self._contract = runner, contract
        self._deadline = time.monotonic() + seconds
        self._tried: set[Case] = {finding.case}

    def shrink(self) -> Finding:
        """Goes round the kinds of edit, repeating each while it helps. Then explains what is left."""
        first = self.best
        if self.best.variant and not self._out_of_time():
            self._try(replace(self.best.variant, checks=()))
        kinds = (
            *(edits.fewer_steps, edits.fewer_requests, edits.fewer_heads, edits.shorter_together),
            *(edits.plainer, self._narrower, edits.shorter_requests, edits.smaller_numbers),
        )
        progress = True
        while progress:
            progress = False
            for kind in kinds:
                while self._improve(kind(self.best.case)):
                    progress = True
        return self._confirmed(first)

    def _out_of_time(self) -> bool:
        return time.monotonic() >= self._deadline

    def _narrower(self, case: Case) -> Iterator[edits.Edit]:
        for qk_dim, v_dim in [pair for pair in ((64, 64), (128, 128)) if pair in self._contract.dim_pairs]:
            if (qk_dim, v_dim) < (case.qk_dim, case.v_dim):
                yield {"kind": "paged", "head_dim": qk_dim, "v_head_dim": v_dim}

    def _improve(self, candidates: Iterator[edits.Edit]) -> bool:
        for edit in candidates:
            if self._out_of_time():
                break
            try:
                case = self.best.case.edit(**edit)
            except CaseError:
                continue
            if self._try(case):
                return True
        return False

    def _try(self, case: Case) -> bool:
        if case in self._tried or self._contract.refusal(case):
            return False
        self._tried.add(case)
        finding = self._failure(case, explain=False)
        if finding is None or (finding.case != case and not case.steps):  # or that of a follow-up case
            return False
        if (self.best.kind, finding.kind) == ("output", "lse"):  # a wrong output explains more
            return False
        self.best = finding
        return True

    def _failure(self, case: Case, explain: bool) -> Finding | None:
        name = self.best.backend
        finding = self._runner.run(case, only=[name], explain=explain).results[name].finding
        return finding if finding and not finding.known and kind_of(finding) == kind_of(self.best) else None

    def _confirmed(self, first: Finding) -> Finding:
        """Run the shrunk case again and explain it. For a flaky failure, report how many runs failed."""
        if self.best.kind in ("hang", "crash") and self._out_of_time():
            return self.best
        if again := self._failure(self.best.case, explain=True):
            self.best = again
            if self._out_of_time() or self._failure(self.best.case, explain=False):
                return again
        failures = [self._failure(self.best.case, explain=False) for _ in range(_RUNS)]
        if not any(failures) and self.best.case != first.case:  # the steps to it were luck
            self.best = first
            return self._confirmed(first)
        failed, runs = sum(map(bool, failures)) + 1 + bool(again), _RUNS + 2 + bool(again)
        note = f"it failed in {failed} of {runs} runs: a race, or state left by an earlier call"
        self.best = replace(self.best, message=f"{self.best.message}\n{note}", cause="intermittent")
        return self.best
