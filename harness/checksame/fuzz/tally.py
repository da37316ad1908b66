"""What a campaign has seen so far."""

from collections import Counter
from dataclasses import dataclass, field

from checksame.checks import Finding, Result


@dataclass
class Tally:
    """Of one backend."""

    outcomes: Counter[str] = field(default_factory=Counter)
    share: float = 0.0  # the largest among passes, for the output
    lse_share: float | None = None
    lower_precision: int = 0
    declined: Counter[str] = field(default_factory=Counter)  # by reason
    applied: set[str] = field(default_factory=set)
    skipped: dict[str, str] = field(default_factory=dict)

    def add(self, result: Result) -> None:
        self.outcomes[result.outcome] += 1
        self.applied |= result.measures.keys()
        self.skipped |= result.skipped
        if result.reason:
            self.declined[result.reason] += 1
        if result.outcome == "pass":
            self.share = max(self.share, result.share or 0.0)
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
    examples: int = 0  # distinct cases, those of shrinking aside
    seconds: float = 0.0
    features: Counter[str] = field(default_factory=Counter)  # among the cases that some backend ran
    findings: list[Finding] = field(default_factory=list)  # shrunk; at most one for a backend
    witnesses: dict[str, list[str]] = field(default_factory=dict)  # by backend: who passes its finding's case
    known: dict[tuple[str, str], Finding] = field(default_factory=dict)  # the first, by backend and title
    cut_short: str = ""  # why the campaign ended before its budget did
