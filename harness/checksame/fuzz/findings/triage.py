"""Sorts a campaign's failures into groups, and shrinks the first of each."""

import time
from collections.abc import Callable
from dataclasses import replace

from checksame.backends import Contract
from checksame.checks import Finding
from checksame.checks.bits import SAME_BITS
from checksame.fuzz.budget import Budget
from checksame.fuzz.findings.grouping import Group, traits
from checksame.fuzz.findings.shrinking import Shrinker
from checksame.fuzz.findings.trials import Trials
from checksame.problem import Case
from checksame.running.runner import Runner

_FIRST_REPEATS = 3  # of a group are examined for another cause, unless that has taken _PATIENCE seconds
_PATIENCE = 10.0
_SHARE_FOR_REPEATS = 0.1  # of the campaign's time, for later ones


class Triage:
    """Adds failures to `groups`. `examples` and `elapsed` say how far the campaign has come."""

    def __init__(
        self, groups: list[Group], budget: Budget, examples: Callable[[], int], elapsed: Callable[[], float]
    ) -> None:
        self._groups, self._budget, self._examples, self._elapsed = groups, budget, examples, elapsed
        self.waiting: list[Finding] = []  # failures of the last example, not yet grouped
        self._shrinker: Shrinker | None = None
        self._trials: dict[Runner, Trials] = {}
        self._sorting = 0.0  # seconds spent on failures that may belong to a group

    def remember(self, runner: Runner, case: Case) -> None:
        """Note a case that a worker has run, since a later failure may need it."""
        if runner not in self._trials:
            self._trials[runner] = Trials(runner)
        self._trials[runner].history.append(case)

    def close(self) -> None:
        for trials in self._trials.values():
            trials.close()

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
        trials, began = self._trials[runner], time.monotonic()
        history = list(trials.history)
        group = self._needing_earlier_calls(trials, self.waiting[0])
        found = self.waiting[0] if group else self._explained(trials, self.waiting[0])
        group = group or self._weakly_shown(trials, found)
        self._sorting += time.monotonic() - began
        if group := group or self._group_of(found):
            group.count += 1
            del self.waiting[0]
            return None
        seconds = self._elapsed()
        shrinker = self._shrinker = Shrinker(trials, found, contract, self._time_to_shrink(), history[:-1])
        del self.waiting[0]
        if not runner.broken:
            _shrink(shrinker, runner)
        shrunk = shrinker.best
        if group := self._group_of(shrunk):
            group.count += 1
        else:
            needs = traits(shrunk.case) if shrinker.finished else traits(shrunk.case) & shrinker.needs
            self._groups.append(group := Group(shrunk, self._examples(), seconds, needs=needs))
        self._shrinker = None
        group.absorb(found)
        return group if group.count == 1 else None

    def _group_of(self, finding: Finding) -> Group | None:
        return next((group for group in self._groups if group.holds(finding)), None)

    def _may_spend_on(self, group: Group) -> bool:
        early = group.count <= _FIRST_REPEATS and self._sorting < _PATIENCE
        return early or self._sorting < self._elapsed() * _SHARE_FOR_REPEATS

    def _needing_earlier_calls(self, trials: Trials, finding: Finding) -> Group | None:
        """Return the backend's group of failures that need earlier calls, if this failure needs them too."""
        groups = (g for g in self._groups if g.finding.backend == finding.backend and g.finding.case.after)
        if (group := next(groups, None)) is None or finding.subject.after or not self._may_spend_on(group):
            return None if self._group_of(finding) not in (None, group) else group
        trials.prepare()
        afresh = trials.run(finding.case, finding.backend, afresh=True)[0].finding
        return group if afresh is None or afresh.subject.after else None

    def _weakly_shown(self, trials: Trials, finding: Finding) -> Group | None:
        """Return the group of a wrong output, if this failure is a change of bits in a case with that fault.

        A fault may stay within the bound on some values, and then only move a bit from run to run.
        """
        if SAME_BITS not in finding.message or self._group_of(finding):
            return None
        if not any(group.finding.backend == finding.backend for group in self._groups):
            return None
        plain = replace(finding.case, values="normal", sm_scale=None, checks=())
        wrong = trials.run(plain, finding.backend, explain=True)[0].finding
        return self._group_of(wrong) if wrong else None

    def _explained(self, trials: Trials, finding: Finding) -> Finding:
        """Rerun and explain a failure that looks like a repeat of a group's: it may have another cause."""
        group = self._group_of(finding)
        if not group or finding.cause or not self._may_spend_on(group):
            return finding
        again = trials.run(finding.case, finding.backend, explain=True)[0].finding
        return finding if again is None or again.known else again

    def _time_to_shrink(self) -> float:
        """Return the seconds allowed for shrinking one failure.

        Shrinking may overrun the campaign's time limit, by about a quarter of that limit at most.
        """
        budget = self._budget
        left = max(budget.seconds * 1.25 - self._elapsed(), budget.seconds / 4)
        return min(budget.shrink_seconds, budget.seconds / 2, left)


def _shrink(shrinker: Shrinker, runner: Runner) -> None:
    timeout = runner.timeout
    if shrinker.best.kind == "hang":  # every try that hangs costs its time-out
        runner.timeout = min(timeout, max(1.0, 4 * runner.slowest_call))
    try:
        shrinker.shrink()
    finally:
        runner.timeout = timeout
