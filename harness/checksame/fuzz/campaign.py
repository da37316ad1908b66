"""A campaign: draws cases for several backends at once, and shrinks the first failure of each."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import hypothesis
from hypothesis import strategies as st
from hypothesis.errors import Flaky

from checksame.checks import Finding, Runner
from checksame.errors import ChecksameError
from checksame.fuzz.cases import admits_cases, cases
from checksame.fuzz.limits import Limits, Scope
from checksame.fuzz.shrinking import Shrinker
from checksame.fuzz.tally import Summary, Tally
from checksame.problem import Case

_ROUND = 500  # examples; Hypothesis remembers each one of a round


@dataclass(frozen=True)
class Budget:
    examples: float = math.inf
    seconds: float = math.inf
    shrink_seconds: float = 30.0  # for each failure


class _EndRound(BaseException):
    """Passes through Hypothesis without being taken for a failure."""


class _StillFails(Exception):
    pass


class Campaign:
    """A backend leaves at its first failure that is not known; the others go on."""

    def __init__(
        self,
        runner: Runner,
        budget: Budget,
        seed: int = 0,
        scope: Scope | None = None,
        limits: Limits | None = None,
        on_progress: Callable[[Summary], None] = lambda summary: None,
    ) -> None:
        self._runner, self._budget, self._on_progress = runner, budget, on_progress
        self._scope, self._limits = scope or Scope(), limits or Limits.on(runner.device.type)
        narrowed = {info.name: self._scope.narrow(info.contract) for info in runner.backends}
        self._active = {name: contract for name, contract in narrowed.items() if admits_cases(contract)}
        if not self._active:
            raise ChecksameError("no backend serves any case within these limits")
        self.summary = Summary(seed, {name: Tally() for name in narrowed})
        self._seen: set[int] = set()
        self._failures: list[Finding] = []
        self._shrinker: Shrinker | None = None
        self._start = 0.0

    def run(self) -> Summary:
        """Ctrl-C ends it, and keeps what was found."""
        self._start = time.monotonic()
        rounds = 0
        try:
            while self._active and not self._spent():
                before = self.summary.examples
                self._round(hash((self.summary.seed, rounds)))
                rounds += 1
                self._settle()
                if self.summary.examples == before:
                    self.summary.cut_short = "there are no more cases within these limits"
                    break
        except KeyboardInterrupt:
            self.summary.cut_short = "interrupted"
            self._record_shrunk()
            self.summary.findings += self._failures
        self.summary.cut_short = self._runner.broken or self.summary.cut_short
        self.summary.seconds = self._elapsed()
        return self.summary

    def _elapsed(self) -> float:
        return time.monotonic() - self._start

    def _spent(self) -> bool:
        over = self.summary.examples >= self._budget.examples or self._elapsed() >= self._budget.seconds
        return over or bool(self._runner.broken)

    def _round(self, seed: int) -> None:
        """Ends after a round of examples, or once Hypothesis has shrunk a failure."""
        at_once = self._scope.options_at_once
        each = [
            cases(contract=c, limits=self._limits, options_at_once=at_once) for c in self._active.values()
        ]
        errors: list[Exception] = []

        @hypothesis.seed(seed)
        @hypothesis.settings(
            max_examples=_ROUND,
            derandomize=False,
            database=None,
            deadline=None,
            phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
            suppress_health_check=list(hypothesis.HealthCheck),
            report_multiple_bugs=False,
            verbosity=hypothesis.Verbosity.quiet,
        )
        @hypothesis.given(st.one_of(each))
        def agrees(case: Case) -> None:
            try:
                fails = self._shrinker.fails(case) if self._shrinker else self._explore(case)
            except Exception as error:  # our own, and nothing to shrink
                errors.append(error)
                raise _EndRound from error
            if self._shrinker and self._shrinker.drawn_enough():
                raise _EndRound
            if fails:
                raise _StillFails

        with suppress(_EndRound, _StillFails, Flaky):
            agrees()
        if errors:
            raise errors[0]

    def _explore(self, case: Case) -> bool:
        if self._spent():
            raise _EndRound
        if hash(case) in self._seen:
            return False
        self._seen.add(hash(case))
        summary, ran = self.summary, self._runner.run(case, only=self._active)
        summary.examples += 1
        if any(result.measures for result in ran.results.values()):
            summary.features.update(case.features)
        for result in ran.results.values():
            summary.tallies[result.backend].add(result)
            if result.finding and result.finding.known:
                summary.known.setdefault((result.backend, result.finding.known), result.finding)
            elif result.finding:
                self._failures.append(result.finding)
        self._on_progress(summary)
        if self._failures:
            self._begin_shrinking()
        return self._shrinker is not None

    def _begin_shrinking(self) -> None:
        """Shrinking may outlast the campaign's time, by half of that at most."""
        finding = self._failures.pop(0)
        contract = self._active.pop(finding.backend)
        seconds = min(self._budget.shrink_seconds, self._budget.seconds / 2)
        self._shrinker = Shrinker(self._runner, finding, contract, seconds)

    def _settle(self) -> None:
        """Finishes with each backend that failed on the round's last example."""
        while self._shrinker:
            self._shrinker.reduce()
            finding = self._shrinker.best
            self._record_shrunk()
            others = [name for name in self.summary.tallies if name != finding.backend]
            passes = self._runner.run(finding.case, only=others).with_outcome("pass")
            self.summary.witnesses[finding.backend] = [result.backend for result in passes]
            if self._failures:
                self._begin_shrinking()

    def _record_shrunk(self) -> None:
        if self._shrinker:
            self.summary.findings.append(self._shrinker.best)
            self._shrinker = None
            self._on_progress(self.summary)
