"""What a diff found."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from checksame.dumps.call_verdict import CallVerdict
from checksame.dumps.compare.drift import Allowance
from checksame.dumps.compare.rule import Tolerance
from checksame.dumps.entries import Dump, DumpProblem, Key
from checksame.dumps.options import Options
from checksame.dumps.pair.caches import UnusedSlots
from checksame.dumps.pair.forks import TokenFork
from checksame.dumps.pair.mapping import Link
from checksame.dumps.pair.pairing import Missing, Pair

Status = Literal["identical", "rounding", "drifted", "diverged"]
STATUSES: tuple[Status, ...] = ("identical", "rounding", "drifted", "diverged")
Reason = Literal["jump", "spike", "factor", "non-finite", "tolerance", "unequal", "mismatch", "recomputed"]


@dataclass
class Details:
    """Error statistics for one pair of tensors, over the elements that are finite on both sides.

    Indices are into the aligned shape.
    """

    shape: list[int]
    row: list[int]  # the worst; its index lacks the last axis
    element: list[int]
    a: Any
    b: Any
    max_abs: float
    max_rel: float  # |a - b| / |b|
    max_ulps: float | None
    rel_l2: float
    cosine: float | None
    elements: int
    differing: int
    mismatches: int  # outside the tolerance; under the drift rule, those that differ in failing rows
    rows: int
    failing_rows: int
    non_finite: tuple[int, int]  # NaN or infinity that the other side lacks
    patterns: list[str]
    cache: dict[str, dict[str, int]]  # for each paged side, the element's request, token, page and slot


@dataclass(slots=True)
class Comparison:
    pair: Pair = field(repr=False)
    status: Status = "identical"
    reason: Reason | None = None  # why it diverged
    message: str | None = None
    elements: int = 0
    error: float | None = None  # of the worst row
    precision: str | None = None
    allowance: Allowance | None = None
    tolerance: Tolerance | None = None
    suspect: bool = False
    limit_broken: float | None = None  # by the test that it failed
    blind: str | None = None  # why its limits are so wide that even unrelated rows would pass
    nans: tuple[int, int] = (0, 0)
    first_nan: list[int] | None = None
    unused: UnusedSlots | None = None
    remarks: tuple[str, ...] = ()
    details: Details | None = None
    recomputed: tuple[CallVerdict | None, CallVerdict | None] | None = None  # A's attention call, and B's

    @property
    def key(self) -> Key:
        return self.pair.key


@dataclass(frozen=True)
class ExpertFlip:
    """A token for which the two runs' routers chose different experts."""

    step: int | None
    layer: int
    request: int  # counted in A, in order of arrival
    position: int
    experts: tuple[tuple[int, ...], tuple[int, ...]] | None  # in A and in B, if they were dumped
    margin: float | None  # between the rivals in A's router scores; None if the dump cannot show it

    def __str__(self) -> str:
        chosen = ": {} in A, {} in B".format(*map(list, self.experts)) if self.experts else ""
        margin = "" if self.margin is None else f", margin {self.margin:.2g}"
        return f"request {self.request}, position {self.position}{chosen}{margin}"


@dataclass
class Divergence:
    comparison: Comparison
    inputs: list[Comparison]  # its layer's tensors before it, or failing those the tensor before it
    inputs_agreed: bool | None  # False if it is itself an input; None if no input was dumped
    culprit: Literal["a", "b", "both", "neither"] | None = None  # known only by recomputing
    cause: str | None = None
    saved: list[Path | str] = field(default_factory=list)  # each wrong call's case file, or why there is none

    @property
    def step(self) -> int | None:
        return self.comparison.key.step

    @property
    def layer(self) -> int | None:
        return self.comparison.key.layer

    @property
    def name(self) -> str:
        return self.comparison.key.name


@dataclass(repr=False)
class DiffResult:
    a: Dump
    b: Dump
    options: Options
    comparisons: list[Comparison] = field(default_factory=list)  # in execution order
    missing: list[Missing] = field(default_factory=list)
    problems: list[DumpProblem] = field(default_factory=list)
    set_aside: Counter[str] = field(default_factory=Counter)
    notes: list[str] = field(default_factory=list)
    first_divergence: Divergence | None = None
    fork: Comparison | None = None  # the token ids that first differ, unless at a near tie
    token_forks: list[TokenFork] = field(default_factory=list)  # each request's, near ties included
    expert_flips: list[ExpertFlip] = field(default_factory=list)  # those that are no fault
    mapping: list[Link] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)  # what a pass does not cover
    vacuous: str | None = None  # why the comparison shows nothing

    @property
    def verdict(self) -> Literal["pass", "fail", "error"]:
        if self.problems or not self.compared_something or self.vacuous:
            return "error"
        return (
            "fail" if self.first_divergence or (self.missing and not self.options.allow_missing) else "pass"
        )

    @property
    def ok(self) -> bool:
        return self.verdict == "pass"

    @property
    def compared_something(self) -> bool:
        return any(item.elements or item.status == "diverged" for item in self.comparisons)

    @property
    def share_compared(self) -> float:
        """The fraction of the selected tensors that were compared. A pair counts as one tensor."""
        total = len(self.comparisons) + len(self.missing) + self.set_aside.total()
        return len(self.comparisons) / total if total else 0.0

    @property
    def counts(self) -> dict[Status, int]:
        found = Counter(item.status for item in self.comparisons)
        return {status: found[status] for status in STATUSES}

    @property
    def suspects(self) -> list[Comparison]:
        return [item for item in self.comparisons if item.suspect]

    @property
    def first_nan(self) -> Comparison | None:
        return next((item for item in self.comparisons if any(item.nans)), None)

    def __bool__(self) -> bool:
        """Return `ok`, so that `assert diff(a, b)` cannot pass on a difference."""
        return self.ok
