"""Measures how long a worker's backends compile, and decides when it may take a new specialisation."""

import statistics
from collections import deque
from dataclasses import dataclass, field

from checksame.checks import CaseResult
from checksame.fuzz.draw.specialisation import Specialisation
from checksame.fuzz.stream import Source
from checksame.problem import Case

_SLOW_CALLS = 0.1  # seconds in a case's kernel calls, from which it may have compiled
_GRACE = 2.0  # seconds of compiling that are always allowed, so that loading a library changes no campaign
_SHARE = 0.42  # of the time may go to compiling; the rest of a half is for compiles that come unforeseen
_LONGEST_OWED = 30.0  # seconds that one compile counts for, so that a very slow build leaves time for another
_LONGEST_EARNED = 8  # times the median case: a giant one buys no compiles, since it brings only one example
_ON_CREDIT = 4  # so many first specialisations earn their compile time afterwards, and later ones before
_FIRST_LAYOUTS = 32  # that each specialisation gets, however long they take
_WASTED_SHARE = 0.05  # of the time may go to second runs that show no compiling


@dataclass(eq=False)
class Visited:
    """A specialisation that a worker has run."""

    source: Source
    specialisation: Specialisation
    taken: bool = False  # and not only drawn ahead
    drawn: int = 0  # cases
    passed: int = 0
    failed: int = 0
    declined: int = 0
    compile_seconds: float = 0.0
    seconds: float = 0.0  # of its cases, compiling aside

    @property
    def turn(self) -> tuple[int, float]:
        """A sort key: the least gets more layouts. After their first ones, all get equal time."""
        return min(self.drawn, _FIRST_LAYOUTS), self.seconds

    @property
    def is_worth_more(self) -> bool:
        """Whether more layouts could show something new, and not just a known failure or a refusal."""
        return self.failed <= self.passed + 4 and self.declined <= 2 * self.passed + 2


@dataclass
class Pace:
    """Tracks how much of one worker's time goes to compiling kernels.

    A case whose kernel calls were slow is run again, and the time that the second run saves counts as compile
    time. This works for any compiler, and tells compiling from a kernel that is merely slow.
    """

    visited: list[Visited] = field(default_factory=list)
    compile_seconds: float = 0.0
    other_seconds: float = 0.0
    _compiled: int = 0  # specialisations
    _owed: float = 0.0  # `compile_seconds`, with none longer than _LONGEST_OWED
    _earned: float = 0.0  # `other_seconds`, with no case longer than _LONGEST_EARNED allows
    _latest: deque[float] = field(default_factory=lambda: deque(maxlen=63))  # cases' seconds
    _wasted: float = 0.0
    _slowest_warm: float = 0.0
    _suspect: tuple[CaseResult, Visited | None] | None = None

    @property
    def compiles(self) -> bool:
        return self.compile_seconds > _GRACE

    @property
    def to_run_again(self) -> Case | None:
        return self._suspect[0].case if self._suspect else None

    def affords_another(self) -> bool:
        """Return whether compiling has taken little enough of the time for one more specialisation."""
        owed = self._owed + (self._owed / self._compiled if self._compiled >= _ON_CREDIT else 0)
        return not self.compiles or owed <= _SHARE * (owed + self._earned)

    def note(self, ran: CaseResult, visited: Visited | None) -> None:
        """Account for the first run of a case."""
        self.other_seconds += ran.seconds
        # Once the backend is known to compile, a specialisation's first case is always worth a second run.
        is_first = visited is not None and not visited.passed + visited.failed
        affordable = (self.compiles and is_first) or self._wasted <= _WASTED_SHARE * self.other_seconds
        # A large case's calls are slow too, but a small part of its time.
        if ran.call_seconds > max(_SLOW_CALLS, ran.seconds / 3, 0 if affordable else 2 * self._slowest_warm):
            self._suspect = ran, visited
        else:
            self._earn(ran.seconds, visited)

    def _earn(self, seconds: float, visited: Visited | None) -> None:
        self._latest.append(seconds)
        counted = min(seconds, max(_SLOW_CALLS, _LONGEST_EARNED * statistics.median(self._latest)))
        self._earned += counted
        if visited:
            visited.seconds += counted

    def note_second_run(self, ran: CaseResult) -> CaseResult:
        """Account for the run of `to_run_again`, and return the result of its first run."""
        assert self._suspect
        (first, visited), self._suspect = self._suspect, None
        self.other_seconds += ran.seconds
        self._earn(ran.seconds, visited)
        self._slowest_warm = max(self._slowest_warm, ran.call_seconds)
        if (saved := first.call_seconds - ran.call_seconds) < ran.call_seconds:
            self._wasted += ran.seconds
            return first
        self.compile_seconds += saved
        self._owed += min(saved, _LONGEST_OWED)
        self.other_seconds -= saved
        if visited:
            self._compiled += not visited.compile_seconds
            visited.compile_seconds += saved
        return first
