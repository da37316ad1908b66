"""A campaign: draws cases for several backends at once, and shrinks one failure of each cause."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass

from checksame.checks import BackendInfo, CaseResult, Finding
from checksame.errors import ChecksameError
from checksame.fuzz.cases import Space, admits_cases, rotation
from checksame.fuzz.grouping import Group
from checksame.fuzz.limits import Limits, Scope
from checksame.fuzz.reach import edges
from checksame.fuzz.shrinking import Shrinker
from checksame.fuzz.stream import Source, stream
from checksame.fuzz.tally import Summary, Tally
from checksame.problem import Case
from checksame.problem.describe import count
from checksame.running.conclusion import why_inconclusive
from checksame.running.pool import run_all
from checksame.running.runner import Runner

_MOST_REPEATS = 2000  # in a row, before the cases count as used up
_FIRST_DRAWS, _DRAWS_PER_EXAMPLE = 500, 100  # a campaign that compares less often than this gives up
_MOST_UNAVAILABLE = 5  # cases that a backend may fail to build for, before it leaves the campaign
_FIRST_REPEATS = 3  # of a group that are explained; later ones, only while that is a small part of the time


@dataclass(frozen=True)
class Budget:
    examples: float = math.inf
    seconds: float = math.inf
    shrink_seconds: float = 30.0  # for each finding
    findings: int = 5  # a backend leaves the campaign after so many, of different causes


class Campaign:
    def __init__(
        self,
        runner: Runner,
        budget: Budget,
        seed: int = 0,
        scope: Scope | None = None,
        limits: Limits | None = None,
        on_progress: Callable[[Summary], None] = lambda summary: None,
        only: str | None = None,
        jobs: int = 1,
    ) -> None:
        """`only` fuzzes one property: an optional check, "output" (none of those) or "steps".

        An IsolatedRunner shares the cases among `jobs` worker processes.
        """
        self._only, self._jobs = only, jobs
        self._runner, self._budget, self._on_progress = runner, budget, on_progress
        self._scope = scope or Scope()
        self._limits = limits or Limits.on(runner.device.type, runner.free_bytes, jobs)
        served = [info for info in runner.backends if admits_cases(self._scope.narrow(info.contract))]
        if not served:
            raise ChecksameError("no backend serves any case within these limits")
        self._active = {info.name: self._source(info) for info in served}
        self._sources = list(self._active.values())
        self.summary = Summary(seed, {info.name: Tally() for info in runner.backends})
        own = [fault for fault in runner.known if not fault.built_in]
        self._listed = {
            info.name: [fault for fault in own if fault.concerns(info.name, info.version)] for info in served
        }
        self._waiting: list[Finding] = []  # failures of the last example, not yet grouped
        self._shrinker: Shrinker | None = None
        self._start = self._explaining = 0.0

    def _source(self, info: BackendInfo) -> Source:
        checks = rotation(info.abilities, self._runner.device.type == "cuda")
        if "batch" in info.contract.same_bits:  # a promise that only these two put to the test
            checks += ("alone", "twins") * 2
        if self._only:
            checks = () if self._only in ("output", "steps") else (self._only,)
        steps = self._only == "steps" if self._only else None
        space = Space(self._scope.narrow(info.contract), self._limits, self._scope.options_at_once, checks)
        return Source(space, bool(info.abilities - {"out"}), "capture" in info.abilities, steps)

    def run(self) -> Summary:
        """Draw and check cases until the budget is spent. An interruption or error keeps the findings."""
        summary, self._start = self.summary, time.monotonic()
        try:
            self._explore()
        except (KeyboardInterrupt, ChecksameError) as error:
            if isinstance(error, ChecksameError) and not (summary.groups or self._shrinker or self._waiting):
                raise
            summary.cut_short = str(error) if isinstance(error, ChecksameError) else "interrupted"
            summary.error = f"{summary.cut_short} after {count(summary.examples, 'example')}"
            for finding in [*([self._shrinker.best] if self._shrinker else []), *self._waiting]:
                if not self._group_of(finding):
                    summary.groups.append(Group(finding, summary.examples, self._elapsed()))
        summary.cut_short = self._runner.broken or summary.cut_short
        summary.seconds = self._elapsed()
        coverage = {name: tally.coverage for name, tally in summary.tallies.items()}
        summary.error = (
            summary.error or self._runner.broken or why_inconclusive(coverage, self._runner.required)
        )
        for name, each in coverage.items():
            if (
                self._runner.strict
                and summary.cut_short != "interrupted"
                and (found := each.refusal_finding(name))
            ):
                summary.groups.append(Group(found, summary.examples, summary.seconds, each.declined))
        return summary

    def _elapsed(self) -> float:
        return time.monotonic() - self._start

    def _explore(self) -> None:
        def wanted() -> float:
            return self._budget.examples - self.summary.examples

        with closing(run_all(self._runner, self._cases(), self._active, self._jobs, wanted)) as results:
            for runner, ran in results:
                self._count(ran)
                while self._waiting:
                    self._triage_next(runner)
                self._on_progress(self.summary)
                for name in list(self._active):
                    if self.summary.tallies[name].coverage.unavailable >= _MOST_UNAVAILABLE:
                        self._retire(name)
                if self.summary.drawn >= _DRAWS_PER_EXAMPLE * self.summary.examples + _FIRST_DRAWS:
                    self.summary.cut_short = "the backends serve next to none of the cases drawn"
                    return
                if runner.broken or not self._active:
                    return

    def _cases(self) -> Iterator[Case]:
        """Yield distinct cases until the time is up."""
        cases, repeats = stream(self._sources, self.summary.seed), 0
        seen: set[int] = set()
        while self._elapsed() < self._budget.seconds:
            case = next(cases)
            repeats = repeats + 1 if hash(case) in seen else 0
            if repeats > _MOST_REPEATS:
                self.summary.cut_short = "there are no more cases within these limits"
                return
            if not repeats:
                seen.add(hash(case))
                yield case

    def _count(self, ran: CaseResult) -> None:
        """Add a case's results to the summary. It is an example only if some backend was compared on it."""
        summary, case = self.summary, ran.case
        results = [result for name, result in ran.results.items() if name in self._active]
        summary.drawn += 1
        if any(result.measures or result.finding for result in results):
            summary.examples = summary.compared = summary.examples + 1
            summary.features.update(case.features)
            summary.edges.update(edges(case))
        for result in results:
            summary.tallies[result.backend].add(result)
            summary.tallies[result.backend].coverage.add(case, result)
            if result.finding and result.finding.known:
                summary.known.setdefault((result.backend, result.finding.known), result.finding)
            elif result.finding:
                self._waiting.append(result.finding)
            elif result.outcome == "pass":
                listed = self._listed[result.backend]
                summary.spared.update(f.title for f in listed if case.features.issuperset(f.features))

    def _group_of(self, finding: Finding) -> Group | None:
        return next((group for group in self.summary.groups if group.holds(finding)), None)

    def _triage_next(self, runner: Runner) -> None:
        """Counts the first waiting failure in its group, or shrinks it to found a new one."""
        found = self._waiting[0]
        if self._worth_explaining(found):
            found = self._explained(runner, found) or found
        if group := self._group_of(found):
            group.count += 1
            del self._waiting[0]
            return
        seconds = self._elapsed()
        shrunk = self._shrunk(runner, found)
        if group := self._group_of(shrunk):
            group.count += 1
        else:
            self.summary.groups.append(group := Group(shrunk, self.summary.examples, seconds))
        self._shrinker = None
        group.absorb(found)
        if group.count == 1:
            self._on_progress(self.summary)
            self._after_finding(runner, group)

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

    def _shrunk(self, runner: Runner, finding: Finding) -> Finding:
        """Shrinking may outlast the campaign's time, by a quarter of that at most."""
        budget = self._budget
        left = max(budget.seconds * 1.25 - self._elapsed(), budget.seconds / 4)
        seconds = min(budget.shrink_seconds, budget.seconds / 2, left)
        self._shrinker = Shrinker(runner, finding, self._active[finding.backend].space.contract, seconds)
        del self._waiting[0]
        if runner.broken:
            return finding
        timeout = runner.timeout
        if finding.kind == "hang":  # every try that hangs costs its time-out
            runner.timeout = min(timeout, max(1.0, 4 * runner.slowest_call))
        try:
            return self._shrinker.shrink()
        finally:
            runner.timeout = timeout

    def _after_finding(self, runner: Runner, group: Group) -> None:
        name = group.finding.backend
        if others := [other for other in self.summary.tallies if other != name]:
            passes = runner.run(group.finding.case, only=others, explain=False).with_outcome("pass")
            group.witnesses = [result.backend for result in passes]
        if sum(finding.backend == name for finding in self.summary.findings) >= self._budget.findings:
            self.summary.tallies[name].left_early = True
            self._retire(name)

    def _retire(self, name: str) -> None:
        """Stop drawing cases for a backend, and stop running it."""
        del self._active[name]
        self._sources[:] = self._active.values()
