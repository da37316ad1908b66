"""Counts what each backend was compared on, and decides the verdict of a whole run from that."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from checksame.checks.results import AGAINST, Finding, Result
from checksame.problem import Case
from checksame.problem.describe import count


@dataclass
class Coverage:
    """How one backend fared on the cases that it was offered. Each case is in exactly one count."""

    passed: int = 0
    failed: int = 0
    known: int = 0
    outside: int = 0  # outside its contract, so it was not called
    declined: int = 0  # inside its contract, but it raised Unsupported
    too_large: int = 0  # for this machine's memory
    unavailable: int = 0  # it could not run, as for want of a compiler
    reasons: dict[str, Counter[str]] = field(default_factory=dict)  # for the last four, by their names
    first_declined: Case | None = None
    same_bits: int = 0  # among the compared cases, those with the bits of the backend `--against`
    no_baseline: str = ""  # why a case could not be compared with that backend
    only_written: int = 0  # among the passed cases, those in which a cache writer ran and no attention

    @property
    def compared(self) -> int:
        return self.passed + self.failed + self.known

    def add(self, case: Case, result: Result) -> None:
        name = {"pass": "passed", "fail": "failed", "unsupported": result.why}.get(
            result.outcome, result.outcome
        )
        setattr(self, name, getattr(self, name) + 1)
        if result.reason:
            self.reasons.setdefault(name, Counter())[result.reason] += 1
        if name == "declined":
            self.first_declined = self.first_declined or case
        self.same_bits += AGAINST in result.measures and not result.measures[AGAINST].fault
        self.only_written += name == "passed" and result.measures.keys() == {"append"}
        self.no_baseline = self.no_baseline or result.skipped.get(AGAINST, "")

    def commonest_reason(self, *kinds: str) -> str:
        """Return the most frequent reason of the first of these kinds that has any."""
        return next((self.reasons[kind].most_common(1)[0][0] for kind in kinds if kind in self.reasons), "")

    def counts(self) -> dict[str, int]:
        names = ("compared", "outside", "declined", "too_large", "unavailable")
        return {name: getattr(self, name) for name in names}

    def refusal_finding(self, backend: str) -> Finding | None:
        """Return the finding for `--strict` if the backend declined most of the cases inside its contract."""
        if self.declined <= self.compared or self.first_declined is None:
            return None
        message = (
            f"it declined {self.declined} of {count(self.declined + self.compared, 'case')} inside its own "
            f"contract, most often with: {self.commonest_reason('declined')}\n"
            "narrow the contract to what it serves"
        )
        return Finding(backend, "declined", message, self.first_declined, cause="declined")


def coverage_line(coverages: Iterable[Coverage]) -> str:
    """Return "5 compared, 2 outside the contract, ...", summed over backends, without the empty counts."""
    coverages = list(coverages)
    total = sum((Counter(coverage.counts()) for coverage in coverages), Counter[str]())
    words = {
        "outside": "outside the contract",
        "declined": "declined inside it",
        "too_large": "too large for the free memory",
    }
    others = [f"{number:,} {words.get(name, name)}" for name, number in total.items() if name != "compared"]
    if same := sum(coverage.same_bits for coverage in coverages):
        others.insert(0, f"{same:,} with the same bits")
    if written := sum(coverage.only_written for coverage in coverages):
        others.insert(0, f"{written:,} of them as a cache writer only")
    return ", ".join([f"{total['compared']:,} compared", *others])


def why_inconclusive(coverage: Mapping[str, Coverage], required: Iterable[Collection[str]] = ()) -> str:
    """Return why a run without findings is inconclusive, or "" if it is a pass.

    In each group of backends in `required`, at least one must have been compared.
    """
    for name, each in coverage.items():
        if each.unavailable:
            reason = each.commonest_reason("unavailable")
            return f"{name} could not run {count(each.unavailable, 'case')}: {reason}"
        if each.no_baseline and not each.same_bits:
            return f"the bits of {name} were compared on no case ({each.no_baseline})"

    def reasons(names: Iterable[str]) -> str:
        kinds = ("declined", "too_large", "outside")
        found = {name: coverage[name].commonest_reason(*kinds) for name in names}
        found |= {name: "only known faults" for name in found if coverage[name].known}
        return "; ".join([f"{name}: {why or 'no case to serve'}" for name, why in found.items()][:3])

    if not any(each.passed for each in coverage.values()):
        return f"nothing was compared ({reasons(coverage) or 'no backend can run'})"
    for names in required:
        if not any(coverage[name].compared for name in names):
            return f"a backend that was asked for compared nothing ({reasons(names)})"
    return ""


def verdict_of(failed: bool, inconclusive: str) -> Literal["pass", "fail", "error"]:
    """Return the run's verdict. A finding makes it "fail" even if the run is incomplete."""
    return "fail" if failed else "error" if inconclusive else "pass"
