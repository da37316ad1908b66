"""A campaign: runs drawn cases on several backends at once, and keeps one shrunk failure of each fault."""

import time
from collections.abc import Callable, Iterable
from contextlib import closing

from checksame.checks import BackendInfo, CaseResult
from checksame.errors import ChecksameError
from checksame.fuzz.budget import Budget
from checksame.fuzz.draw.checks import declared_checks, rotation
from checksame.fuzz.draw.space import Space, admits_cases
from checksame.fuzz.drawers import drawers_for
from checksame.fuzz.findings.grouping import Group
from checksame.fuzz.findings.triage import Triage
from checksame.fuzz.limits import Limits, Scope
from checksame.fuzz.reach import edges
from checksame.fuzz.stream import Source
from checksame.fuzz.supply import CaseSupply
from checksame.fuzz.tally import Summary, Tally
from checksame.problem import Case
from checksame.problem.describe import count
from checksame.running.conclusion import why_inconclusive
from checksame.running.isolation import IsolatedRunner
from checksame.running.pool import run_all
from checksame.running.runner import Runner

_FIRST_DRAWS, _DRAWS_PER_EXAMPLE = 500, 100  # a campaign that compares less often than this gives up
_MOST_UNAVAILABLE = 5  # cases that a backend may fail to build for, before it leaves the campaign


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
        earlier: Iterable[Case] = (),
    ) -> None:
        """`only` fuzzes one property: an optional check, "output" (none of those) or "steps".

        An IsolatedRunner shares the cases among `jobs` worker processes. The `earlier` cases, failures of
        another campaign, run first if this one could have drawn them.
        """
        self._only, self._jobs = only, jobs if isinstance(runner, IsolatedRunner) else 1
        self._runner, self._budget, self._on_progress = runner, budget, on_progress
        self._scope = scope or Scope()
        self._limits = limits or Limits.on(runner.device.type, runner.free_bytes, jobs)
        served = [info for info in runner.backends if admits_cases(self._scope.narrow(info.contract))]
        if not served:
            raise ChecksameError("no backend serves any case within these limits")
        self._sources = {info.name: self._source(info) for info in served}
        self._active = dict(self._sources)
        self.summary = Summary(seed, {info.name: Tally() for info in runner.backends})
        own = [fault for fault in runner.known if not fault.built_in]
        self._listed = {
            info.name: [fault for fault in own if fault.concerns(info.name, info.version)] for info in served
        }
        self._start = 0.0
        self._triage = Triage(self.summary.groups, budget, lambda: self.summary.examples, self._elapsed)
        first = list(filter(self._could_draw, earlier))
        # A strict run fails a backend that declines most of its contract, so it must see every refusal.
        self._supply = CaseSupply(self._active, seed, first, self._has_time, avoid_declined=not runner.strict)

    def _source(self, info: BackendInfo) -> Source:
        scope, contract = self._scope, self._scope.narrow(info.contract)
        checks = rotation(info.abilities, self._runner.device.type == "cuda") + declared_checks(contract)
        if self._only:
            checks = () if self._only in ("output", "steps") else (self._only,)
        steps = self._only == "steps" if self._only else None
        narrowing = (scope.heads, scope.fixed, scope.layers)
        space = Space(contract, self._limits, scope.options_at_once, checks, *narrowing)
        return Source(
            space, bool(info.abilities - {"out", "merge_parts"}), "capture" in info.abilities, steps
        )

    def _could_draw(self, case: Case) -> bool:
        own_property = "steps" if case.steps else next(iter(case.checks), "output")
        served = any(not source.space.contract.refusal(case) for source in self._sources.values())
        small = max(case.kv_lens) <= self._limits.keys and max(case.qo_lens) <= self._limits.queries
        return served and small and self._scope.holds(case) and self._only in (None, own_property)

    def run(self) -> Summary:
        """Draw and check cases until the budget is spent. An interruption or error keeps the findings."""
        summary, self._start = self.summary, time.monotonic()
        gpu, isolated = self._runner.device.type == "cuda", isinstance(self._runner, IsolatedRunner)
        try:
            with self._supply.drawing_in(drawers_for(self._jobs, gpu) if isolated else 0):
                self._explore()
        except (KeyboardInterrupt, ChecksameError) as error:
            if isinstance(error, ChecksameError) and not (summary.groups or self._triage.unsorted):
                raise
            summary.cut_short = str(error) if isinstance(error, ChecksameError) else "interrupted"
            summary.error = f"{summary.cut_short} after {count(summary.examples, 'example')}"
            self._triage.keep_unsorted()
        finally:
            self._triage.close()
        self._conclude()
        return summary

    def _conclude(self) -> None:
        summary, runner, paces = self.summary, self._runner, self._supply.paces
        summary.cut_short = runner.broken or summary.cut_short
        summary.seconds = self._elapsed()
        summary.specialisations = self._supply.specialisations
        summary.compile_seconds = sum(pace.compile_seconds for pace in paces)
        summary.busy_seconds = summary.compile_seconds + sum(pace.other_seconds for pace in paces)
        for name, source in self._sources.items():
            summary.tallies[name].avoided = source.declines.avoided()
        coverage = {name: tally.coverage for name, tally in summary.tallies.items()}
        summary.error = summary.error or runner.broken or why_inconclusive(coverage, runner.required)
        if runner.strict and summary.cut_short != "interrupted":
            for name, each in coverage.items():
                if found := each.refusal_finding(name):
                    summary.groups.append(Group(found, summary.examples, summary.seconds, each.declined))

    def _elapsed(self) -> float:
        return time.monotonic() - self._start

    def _has_time(self) -> bool:
        return self._elapsed() < self._budget.seconds

    def _explore(self) -> None:
        summary, waiting = self.summary, self._triage.waiting

        def wanted() -> float:
            return self._budget.examples - summary.examples

        with closing(run_all(self._runner, self._supply, self._active, self._jobs, wanted)) as results:
            for runner, ran in results:
                self._count(ran)
                self._triage.remember(runner, ran.case)
                while waiting:
                    if group := self._triage.sort_next(
                        runner, self._sources[waiting[0].backend].space.contract
                    ):
                        self._on_progress(summary)
                        self._after_finding(runner, group)
                self._on_progress(summary)
                for name in list(self._active):
                    if summary.tallies[name].coverage.unavailable >= _MOST_UNAVAILABLE:
                        del self._active[name]
                if summary.drawn >= _DRAWS_PER_EXAMPLE * summary.examples + _FIRST_DRAWS:
                    summary.cut_short = "the backends serve next to none of the cases drawn"
                    return
                if runner.broken or not self._active:
                    return
        if self._supply.used_up:
            summary.cut_short = "there are no more cases within these limits"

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
                faults = (fault for fault in self._runner.known if fault.title == result.finding.known)
                self._sources[result.backend].triggers.update(
                    frozenset(f.features) for f in faults if f.features
                )
            elif result.finding:
                self._triage.waiting.append(result.finding)
            elif result.outcome == "pass":
                listed = self._listed[result.backend]
                summary.spared.update(f.title for f in listed if case.features.issuperset(f.features))

    def _after_finding(self, runner: Runner, group: Group) -> None:
        """Run a new finding's case on the other backends. Drop its backend if that has enough findings."""
        name = group.finding.backend
        if group.needs:
            self._sources[name].triggers.add(group.needs)
        if others := [other for other in self.summary.tallies if other != name]:
            passes = runner.run(group.finding.case, only=others, explain=False).with_outcome("pass")
            group.witnesses = [result.backend for result in passes]
        if sum(finding.backend == name for finding in self.summary.findings) >= self._budget.findings:
            self.summary.tallies[name].left_early = True
            del self._active[name]
