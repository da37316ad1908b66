"""What a campaign has seen so far."""

from collections import Counter
from dataclasses import dataclass, field

from checksame.checks import Finding, Result
from checksame.fuzz.findings.grouping import Group
from checksame.running.conclusion import Coverage


@dataclass
class Tally:
    """The counts of one backend."""

    outcomes: Counter[str] = field(default_factory=Counter)
    share: float = 0.0  # the largest among passes, for the output
    lse_share: float | None = None
    lower_precision: int = 0
    declined: Counter[str] = field(default_factory=Counter)  # by reason
    unconfirmed: int = 0  # excesses of rounding's size that fresh values did not repeat
    left_early: bool = False  # it had as many findings as the budget allows
    applied: Counter[str] = field(default_factory=Counter)  # by check
    skipped: dict[str, str] = field(default_factory=dict)
    coverage: Coverage = field(default_factory=Coverage)
    tolerated: Counter[str] = field(default_factory=Counter)  # by what only --strict fails
    avoided: list[str] = field(default_factory=list)  # settings that it kept declining, and got no more

    def add(self, result: Result) -> None:
        self.outcomes[result.outcome] += 1
        self.applied.update(result.measures.keys())
        self.skipped |= result.skipped
        self.tolerated.update({measure.tolerated for measure in result.measures.values()} - {""})
        if result.reason:
            self.declined[result.reason] += 1
        if result.outcome == "pass":
            self.share = max(self.share, result.share or 0.0)
            self.unconfirmed += result.unconfirmed
            self.lower_precision += result.lower_precision
            if "lse" in result.measures:
                self.lse_share = max(self.lse_share or 0.0, result.measures["lse"].share or 0.0)

    @property
    def never_applied(self) -> dict[str, str]:
        return {check: reason for check, reason in self.skipped.items() if check not in self.applied}


@dataclass
class Summary:
    seed: int
    tallies: dict[str, Tally]
    examples: int = 0  # distinct cases that some backend was compared on, those of shrinking aside
    compared: int = 0  # the same number
    seconds: float = 0.0
    features: Counter[str] = field(default_factory=Counter)  # among the compared cases
    edges: Counter[str] = field(default_factory=Counter)  # likewise
    groups: list[Group] = field(default_factory=list)
    known: dict[tuple[str, str], Finding] = field(default_factory=dict)  # the first, by backend and title
    spared: Counter[str] = field(default_factory=Counter)  # by title: passes with a listed fault's features
    cut_short: str = ""  # why the campaign ended before its budget did
    drawn: int = 0  # distinct cases, with those that no backend served
    error: str = ""  # why the campaign is no pass, even without findings
    specialisations: int = 0
    compile_seconds: float = 0.0  # summed over the workers
    busy_seconds: float = 0.0  # likewise, with compiling and without shrinking

    @property
    def findings(self) -> list[Finding]:
        """The shrunk failures: one for each backend and fault."""
        return [group.finding for group in self.groups]
