"""What running a case gives. Plain values without tensors, so that they can cross between processes."""

from dataclasses import dataclass, field
from typing import Any, Literal

from checksame.backends import Contract
from checksame.judge.explain import SeenKeys
from checksame.judge.verdict import Measure
from checksame.problem import Case

Outcome = Literal["pass", "fail", "known", "unsupported", "unavailable"]
AGAINST = "against"  # the check that compares the bits of two backends


@dataclass(frozen=True)
class BackendInfo:
    name: str
    version: str
    contract: Contract
    abilities: frozenset[str] = frozenset()  # the methods and keywords that steer the fuzzer


@dataclass(frozen=True)
class Finding:
    backend: str
    check: str
    message: str
    case: Case
    known: str = ""  # the title of the listed fault that it matches
    variant: Case | None = None  # the call, derived from `case`, whose result was itself wrong
    symptom: str = ""  # the check that this result failed, if it is not `check`
    cause: str = ""  # the explanation's key; empty until it has been looked for
    seen: SeenKeys | None = field(default=None, compare=False)  # the keys that wrong rows read, if known
    signatures: frozenset[str] = frozenset()  # that it has, among those that known faults ask for

    @property
    def subject(self) -> Case:
        return self.variant or self.case

    @property
    def kind(self) -> str:
        """The basic check that failed, whichever check's run showed it."""
        return self.symptom or self.check


@dataclass
class Result:
    """The outcome of one backend on one case."""

    backend: str
    outcome: Outcome
    reason: str = ""  # why it is unsupported or unavailable
    measures: dict[str, Measure] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)  # the checks that did not apply, and why
    finding: Finding | None = None
    unconfirmed: bool = False  # just past the bound, and within it on every set of fresh values
    # Only for "unsupported": outside the contract, declined inside it, or too large for the memory here.
    why: Literal["outside", "declined", "too_large"] = "outside"

    @property
    def share(self) -> float | None:
        """The output's largest error as a share of its bound, over every run."""
        shares = [m.share for name, m in self.measures.items() if m.share is not None and name != "lse"]
        return max(shares, default=None)

    @property
    def lower_precision(self) -> bool:
        return any(measure.lower_precision for measure in self.measures.values())


@dataclass(frozen=True)
class CaseResult:
    case: Case
    results: dict[str, Result]  # by backend
    differences: dict[tuple[str, str], float]  # the largest between the outputs of two backends
    witnessed: Any = None  # what the run's `witness` returned
    seconds: float = field(default=0.0, compare=False)  # for the whole run
    call_seconds: float = field(default=0.0, compare=False)  # of those, inside the backends' calls

    def with_outcome(self, outcome: Outcome) -> list[Result]:
        return [result for result in self.results.values() if result.outcome == outcome]
