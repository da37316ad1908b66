"""Makes a failing case small, within a time budget, by edits that leave all other values as they were."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from checksame.backends import Contract
from checksame.checks import Finding
from checksame.fuzz.findings import edits
from checksame.fuzz.findings.grouping import kind_of, traits
from checksame.fuzz.findings.history import needed_calls
from checksame.fuzz.findings.trials import Trials
from checksame.fuzz.findings.trigger import trigger_line, weakened
from checksame.judge.compare import BLANK_ROW
from checksame.judge.explain.evidence import UNEXPLAINED
from checksame.problem import Case, CaseError
from checksame.problem.describe import describe
from checksame.running.runner import Runner

_RUNS = 5  # to tell a failure that comes and goes
_Edits = Callable[[Case], Iterator[edits.Edit]]


class Shrinker:
    """Shrinks one finding. `best` is always an observed failure, so shrinking may stop at any time."""

    def __init__(
        self,
        runner: Runner | Trials,
        finding: Finding,
        contract: Contract,
        seconds: float,
        history: Sequence[Case] = (),
    ) -> None:
        """`history` has the cases that the worker ran before the failing one."""
        self.best = finding
        self.needs: set[str] = set()  # traits without which some variant passed
        self.finished = False
        self._trials = runner if isinstance(runner, Trials) else Trials(runner)
        self._contract, self._seconds = contract, seconds
        self._deadline = time.monotonic() + seconds
        self._tried: set[Case] = {finding.case}
        self._before_best = history

    def shrink(self) -> Finding:
        """Shrink the case, find any earlier call that it needs, weaken its values, and explain it."""
        first, thorough = self.best, self._seconds > 0
        if thorough:
            self._trials.prepare()
        if self.best.variant and thorough:
            self._try(replace(self.best.variant, checks=()))
        if self.best.kind in ("hang", "crash") or self.best.case.after or self._failure(self.best.case):
            self._edit()
        if thorough and not self.best.case.after and self._add_earlier_calls():
            self._edit()
        weakest = self._weaken() if thorough else self.best.case
        self._confirm(first)
        if thorough and self.best.cause == UNEXPLAINED and self.best.case != first.case:
            self._explain_larger(first.case)
        lines = [self.best.message]
        if self.best.case.after:
            lines += _earlier_lines(self.best.case)
        elif self.finished and self.best.cause != "intermittent" and kind_of(self.best) == "output":
            lines.append(trigger_line(self._trials, self.best, weakest, self._contract))
        if thorough and not self.finished and self.best.cause != "intermittent":
            lines.append("the time for shrinking ran out, so the fault may not need all of this case")
        self.best = replace(self.best, message="\n".join(filter(None, lines)))
        return self.best

    def _out_of_time(self) -> bool:
        return time.monotonic() >= self._deadline

    def _extend_time(self) -> None:
        """Leave the next stage some time, even if the edits have used it all."""
        self._deadline = max(self._deadline, time.monotonic() + self._seconds / 3)

    def _edit(self) -> None:
        """Shrink the layout first, which compiles nothing. Then the specialisation too."""
        kinds: tuple[_Edits, ...] = (
            *(edits.fewer_steps, edits.fewer_requests, edits.shorter_together, edits.plainer),
            *(edits.fewer_heads, self._narrower, edits.shorter_requests, edits.smaller_numbers),
            edits.smaller_with_other_data,
        )
        for may_compile in (False, True):
            self._improve(self._plainest, may_compile)
            progress = True
            while progress:
                progress = False
                for kind in kinds:
                    while self._improve(kind, may_compile):
                        progress = True
        self.finished = not self._out_of_time()

    def _plainest(self, case: Case) -> Iterator[edits.Edit]:
        """Go to the smallest specialisation in one step, since each step costs a compilation."""
        pages = {"page_size": 16, "layout": "NHD", "splits": 0} if self._contract.serves_page_size(16) else {}
        shape = pages | next(self._narrower(case), {})
        for edit in (shape | {"q_heads": 1, "kv_heads": 1}, shape):
            yield from (edit | other for other in ({}, *edits.other_seeds(case)))

    def _narrower(self, case: Case) -> Iterator[edits.Edit]:
        """Go to the plainest head dims. Those have other values, so other seeds get a try too."""
        for dims in [pair for pair in ((64, 64), (128, 128)) if pair in self._contract.dim_pairs]:
            if dims == (case.qk_dim, case.v_dim) or (dims[0] > 64 and dims[0] > case.qk_dim):
                return
            edit = {"kind": "paged", "head_dim": dims[0], "v_head_dim": dims[1]}
            yield from (edit | other for other in ({}, *edits.other_seeds(case)))

    def _improve(self, kind: _Edits, may_compile: bool) -> bool:
        """Try edits of one kind until a smaller case still fails, and return whether one did.

        Each edit is tried on the case and its earlier calls together, and on each call alone.
        """
        calls = [*self.best.case.after, replace(self.best.case, after=())]
        places = range(len(calls))
        for chosen in dict.fromkeys([tuple(places), *((place,) for place in places)]):
            for edit in kind(calls[chosen[-1]]):
                if self._out_of_time():
                    return False
                if not may_compile and edits.compiles(calls[chosen[-1]], edit, self._contract.equal_queries):
                    continue
                try:
                    *earlier, last = (c.edit(**edit) if n in chosen else c for n, c in enumerate(calls))
                except CaseError:
                    continue
                if self._try(replace(last, after=tuple(earlier)) if earlier else last):
                    return True
        return False

    def _try(self, case: Case) -> bool:
        if case in self._tried or any(map(self._contract.refusal, (*case.after, case))):
            return False
        self._tried.add(case)
        finding = self._failure(case)
        if finding is None:
            self.needs |= traits(self.best.case) - traits(case)
            return False
        if finding.case != case and not case.steps:  # a follow-up case failed
            return False
        if (self.best.kind, finding.kind) == ("output", "lse"):  # a wrong output explains more
            return False
        if BLANK_ROW in finding.message and BLANK_ROW not in self.best.message:  # any cause fits zeros
            return False
        self.best, self._before_best = finding, list(self._trials.history)[:-1]
        return True

    def _failure(self, case: Case, explain: bool = False, afresh: bool = False) -> Finding | None:
        finding = self._trials.run(case, self.best.backend, explain, afresh)[0].finding
        return finding if finding and not finding.known and kind_of(finding) == kind_of(self.best) else None

    def _add_earlier_calls(self) -> bool:
        """If the case passes when it runs first, look for the calls that made it fail. Return if found."""
        case = self.best.case

        def fails_alone() -> bool:
            return any(self._failure(case, afresh=True) for _ in range(2))

        if fails_alone():
            return False
        self._extend_time()

        def fails(longer: Case) -> bool:
            return not self._out_of_time() and self._failure(longer) is not None

        longer = needed_calls(case, self._before_best, fails)
        if longer and (found := self._failure(longer)) and self._failure(longer) and not fails_alone():
            self.best = found
            self._extend_time()
        return bool(self.best.case.after)

    def _weaken(self) -> Case:
        """Lower the case's `strength` (the size of its values), and return the weakest case that fails."""
        self._extend_time()
        failures: dict[Case, Finding] = {}

        def share(case: Case) -> float:
            if self._out_of_time():
                self.finished = False
                return 0.0
            result = self._trials.run(case, self.best.backend)[0]
            found = result.finding
            if not found or found.known or found.case != case or kind_of(found) != kind_of(self.best):
                return 0.0
            failures[case], measure = found, result.measures.get(found.check)
            return (measure and measure.share) or math.inf

        weakest, saved = weakened(self.best.case, share)
        self.best = failures.get(saved, self.best)
        return weakest

    def _confirm(self, first: Finding) -> None:
        """Run the shrunk case again and explain it. For a flaky failure, report how many runs failed."""
        if self.best.kind in ("hang", "crash") and self._out_of_time():
            return
        if again := self._failure(self.best.case, explain=True):
            self.best = again
            if self._out_of_time() or self._failure(self.best.case):
                return
        failures = [self._failure(self.best.case) for _ in range(_RUNS)]
        if not any(failures) and self.best.case != first.case:  # the steps to it were luck
            self.best = first
            return self._confirm(first)
        failed, runs = sum(map(bool, failures)) + 1 + bool(again), _RUNS + 2 + bool(again)
        note = f"it failed in {failed} of {runs} runs: a race, or state left by an earlier call"
        self.best = replace(self.best, message=f"{self.best.message}\n{note}", cause="intermittent")

    def _explain_larger(self, case: Case) -> None:
        """Add the explanation of a larger failing case, if it has one: a tiny case may show too little."""
        if self._out_of_time() or not (plain := self._failure(case)):
            return
        if (found := self._failure(case, explain=True)) and found.cause not in (UNEXPLAINED, found.check):
            lines = found.message.splitlines()[len(plain.message.splitlines()) :]
            message = "\n".join([self.best.message, f"before shrinking ({describe(case)}):", *lines])
            self.best = replace(self.best, message=message, cause=found.cause)


def _earlier_lines(case: Case) -> list[str]:
    return [
        "it needs an earlier call: the saved case runs that first, in `after`",
        *(f"the earlier call: {describe(call)}" for call in case.after[:3]),
    ]
