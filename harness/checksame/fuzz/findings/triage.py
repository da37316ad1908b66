"""Sorts a campaign's failures into groups, and shrinks the first of each."""

import time
from collections.abc import Callable

from checksame.backends import Contract
from checksame.checks import Finding
from checksame.fuzz.budget import Budget
from checksame.fuzz.findings.grouping import Group
from checksame.fuzz.findings.shrinking import Shrinker
from checksame.running.runner import Runner

_FIRST_REPEATS = 3  # of a group that are explained; later ones, only while that is a small part of the time


class Triage:
    """Adds failures to `groups`. `examples` and `elapsed` say how far the campaign has come."""

    def __init__(
        self, groups: list[Group], budget: Budget, examples: Callable[[], int], elapsed: Callable[[], float]
    ) -> None:
        self._groups, self._budget, self._examples, self._elapsed = groups, budget, examples, elapsed
        self.waiting: list[Finding] = []  # failures of the last example, not yet grouped
        self._shrinker: Shrinker | None = None
        self._explaining = 0.0

    @property
    def unsorted(self) -> list[Finding]:
        """The failures that are in no group yet, each as far as it has been shrunk."""
        return [*([self._shrinker.best] if self._shrinker else []), *self.waiting]

    def keep_unsorted(self) -> None:
        """Make groups of the failures that were still being worked on, after an interruption."""
        for finding in self.unsorted:
            if not self._group_of(finding):
                self._groups.append(Group(finding, self._examples(), self._elapsed()))

    def sort_next(self, runner: Runner, contract: Contract) -> Group | None:
        """Count the first waiting failure in its group, or shrink it. Return its group if that is new."""
        found = self.waiting[0]
        if self._worth_explaining(found):
            found = self._explained(runner, found) or found
        if group := self._group_of(found):
            group.count += 1
            del self.waiting[0]
            return None
        seconds = self._elapsed()
        shrunk = self._shrunk(runner, found, contract)
        if group := self._group_of(shrunk):
            group.count += 1
        else:
            self._groups.append(group := Group(shrunk, self._examples(), seconds))
        self._shrinker = None
        group.absorb(found)
        return group if group.count == 1 else None

    def _group_of(self, finding: Finding) -> Group | None:
        return next((group for group in self._groups if group.holds(finding)), None)

    def _worth_explaining(self, finding: Finding) -> bool:
        """Only an explanation can tell whether a failure that fits a group has another cause."""
        group = self._group_of(finding)
        if not group or finding.cause:
            return False
        return group.count <= _FIRST_REPEATS or self._explaining < self._elapsed() / 4

    def _explained(self, runner: Runner, finding: Finding) -> Finding | None:
        began = time.monotonic()
        again = runner.run(finding.case, only=[finding.backend]).results[finding.backend].finding
        self._explaining += time.monotonic() - began
        return None if again is None or again.known else again

    def _shrunk(self, runner: Runner, finding: Finding, contract: Contract) -> Finding:
        """Shrinking may outlast the campaign's time, by a quarter of that at most."""
        budget = self._budget
        left = max(budget.seconds * 1.25 - self._elapsed(), budget.seconds / 4)
        seconds = min(budget.shrink_seconds, budget.seconds / 2, left)
        self._shrinker = Shrinker(runner, finding, contract, seconds)
        del self.waiting[0]
        if runner.broken:
            return finding
        timeout = runner.timeout
        if finding.kind == "hang":  # every try that hangs costs its time-out
            runner.timeout = min(timeout, max(1.0, 4 * runner.slowest_call))
        try:
            return self._shrinker.shrink()
        finally:
            runner.timeout = timeout
