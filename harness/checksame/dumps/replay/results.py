"""What a replay found, and its report in words."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from checksame.dumps.call_verdict import STANDINGS, CallVerdict
from checksame.dumps.entries import Dump, DumpProblem, Site
from checksame.dumps.lines import Line, saved_line, spelled_out

DUMPED = "dumped"
_LISTED = 10


@dataclass
class Replayed:
    site: Site
    judgements: dict[str, CallVerdict]  # of the dumped result, under DUMPED, and of each backend's
    saved: Path | str | None = None  # the case file, or why there is none

    @property
    def faults(self) -> dict[str, CallVerdict]:
        return {who: found for who, found in self.judgements.items() if found.faulty}


@dataclass(repr=False)
class ReplayReport:
    dump: Dump
    calls: list[Replayed] = field(default_factory=list)  # in execution order
    problems: list[DumpProblem] = field(default_factory=list)
    backends: list[str] = field(default_factory=list)
    details: int = 5

    @property
    def error(self) -> str | None:
        if self.problems:
            more = f" (and {len(self.problems) - 1:,} more)" if self.problems[1:] else ""
            return f"{self.problems[0].file}: {self.problems[0].cause}{more}"
        if self.first_wrong:
            return None
        for call in self.calls:
            if found_here := [found for found in call.judgements.values() if found.standing == "unverified"]:
                return f"{call.site.key}: {found_here[0].cause}"
        for who in self.backends or [DUMPED]:
            found = [call.judgements[who] for call in self.calls if who in call.judgements]
            if not any(judgement.cleared for judgement in found):
                reason = next(iter(found or self.calls[0].judgements.values())).cause
                return f"{'no call was replayed' if who == DUMPED else f'{who} ran no call'}: {reason}"
        return None

    @property
    def first_wrong(self) -> Replayed | None:
        return next((call for call in self.calls if call.faults), None)

    @property
    def verdict(self) -> Literal["pass", "fail", "error"]:
        return "error" if self.error else "fail" if self.first_wrong else "pass"

    @property
    def ok(self) -> bool:
        return self.verdict == "pass"

    def counts(self, who: str = DUMPED) -> dict[str, int]:
        found = Counter(call.judgements[who].standing for call in self.calls if who in call.judgements)
        return {standing: found[standing] for standing in STANDINGS if found[standing]}

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return f"<ReplayReport: {self.headline()}>"

    def __str__(self) -> str:
        return "\n".join(line.text for line in self.lines())

    def headline(self) -> str:
        if self.error:
            return f"ERROR {self.error}"
        if first := self.first_wrong:
            who, found = next(iter(first.faults.items()))
            return f"FAIL {first.site.key}: {_subject(who, found)} is {found}"
        judged = sum(any(found.cleared for found in call.judgements.values()) for call in self.calls)
        of = f" of {len(self.calls):,}" if judged < len(self.calls) else ""
        low = sum(self.counts(who).get("lower precision", 0) for who in (DUMPED, *self.backends))
        proviso = f"; {low:,} only if scores have 16 bits (see --strict)" if low else ""
        if inferred := self._inferred():
            proviso += f"; {inferred.total():,} only with options that the log does not show (see --assume)"
        calls = "call is" if len(self.calls) == 1 else "calls are"
        return f"PASS {judged:,}{of} attention {calls} right{proviso}"

    def _inferred(self) -> Counter[str]:
        judgements = (call.judgements[DUMPED] for call in self.calls)
        return Counter(found.inferred for found in judgements if found.cleared and found.inferred)

    def lines(self) -> list[Line]:
        head = Line(self.headline(), self.verdict)
        return spelled_out([head, *self._faults(), Line(""), *self._totals()])

    def _faults(self) -> Iterator[Line]:
        wrong = [call for call in self.calls if call.faults]
        for at, call in enumerate(wrong[: max(self.details, 1)]):
            if at or self.error:
                yield from (Line(""), Line(str(call.site.key), "heading"))
            if words := next((found.call for found in call.judgements.values() if found.call), None):
                yield Line(f"  {words}")
            for who, found in call.judgements.items():
                if at or self.error or len(call.judgements) > 1:
                    yield Line(f"  {_subject(who, found)} is {found}")
                yield from (Line(f"  {'  ' * (len(call.judgements) > 1)}{line}") for line in found.lines)
            yield Line(f"  file: {call.site.file}", "aside")
            if call.saved:
                yield Line(f"  {saved_line(call.saved)}")
        if more := len(wrong[max(self.details, 1) :]):
            yield Line(f"and {more:,} more (see --details and --json)")

    def _totals(self) -> Iterator[Line]:
        for who in (DUMPED, *self.backends):
            judged = [call.judgements[who] for call in self.calls if who in call.judgements]
            counts = ", ".join(f"{number:,} {standing}" for standing, number in self.counts(who).items())
            shares = [found.share or 0 for found in judged if found.standing == "right"]
            largest = f"; the right ones reach {max(shares):.2f} of the bound" if shares else ""
            yield Line(f"{self.dump.root if who == DUMPED else who}: {counts or 'no calls'}{largest}")
            skipped = Counter(found.cause for found in judged if found.standing == "not replayed")
            for cause, number in skipped.most_common(_LISTED):
                yield Line(f"  not replayed ({number:,}): {cause}", "warning")
            if partly := sum(bool(found.cleared and found.lines) for found in judged):
                yield Line(
                    f"  calls with requests left out, for inputs that are not finite: {partly:,}", "warning"
                )
        for options, number in self._inferred().most_common(_LISTED):
            yield Line(f"right if given {options} ({number:,})", "warning")
        for problem in self.problems[:_LISTED]:
            yield Line(f"not read: {problem.file}: {problem.cause}", "error")
        yield from (Line(f"note: {note}", "aside") for note in self.dump.notes)


def _subject(who: str, found: CallVerdict) -> str:
    return who if who != DUMPED else "the call" if found.standing == "invalid" else "the dumped result"
