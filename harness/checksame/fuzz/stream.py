"""The endless supply of a campaign's cases. They come in rounds: a few layouts of one specialisation."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from checksame.backends import Contract
from checksame.fuzz.cases import Batches, layouts
from checksame.fuzz.dealing import Dealer
from checksame.fuzz.declines import Declines
from checksame.fuzz.draw.choosing import MOST_IN_A_ROUND, examples_of
from checksame.fuzz.draw.space import Space
from checksame.fuzz.draw.specialisation import Specialisation
from checksame.fuzz.findings.grouping import traits
from checksame.fuzz.novelty import Tried, layout_pairs
from checksame.problem import Case

# The size limits are divided by these in the first rounds,
# so that a slow kernel shows its pace before a large case.
_WARM_UP = (64, 64, 16, 16, 16, 4, 4, 4)
# Rounds grow by one case after so many: short ones meet specialisations sooner, long ones draw faster.
_ROUNDS_OF_A_SIZE = 300
_FURTHER_LAYOUTS = 4  # in a round that returns to a specialisation
# Early layouts are each the most novel of several. Later, every common pair of traits has come up anyway.
_CHOSEN_ROUNDS = 150  # of a campaign's new specialisations
_CHOSEN_FURTHER_ROUNDS = 4  # of those that return to one specialisation
_CANDIDATES = 6
_RETRY_ONE_IN = 25  # rounds may have settings that the backend keeps declining


@dataclass(frozen=True)
class Source:
    """What to draw for one backend."""

    space: Space
    stateful: bool  # the backend plans, appends or has a workspace, so sequences deserve more turns
    graphs: bool
    steps: bool | None = None  # only sequences of steps, or only single calls; None: both
    declines: Declines = field(default_factory=Declines, compare=False)
    triggers: set[frozenset[str]] = field(default_factory=set, compare=False)  # the traits of found faults

    @cached_property
    def declared(self) -> Contract:
        """The contract without its `declines`, whose limits a campaign can only learn by trying."""
        return replace(self.space.contract, declines=None)

    def least_known(self, cases: list[Case]) -> list[Case]:
        """Keep the cases that have the triggers of the fewest faults, of those found so far."""
        own = [traits(case) | ({"nan_slots"} if "poison" in case.checks else set()) for case in cases]
        counts = [sum(needs <= each for needs in self.triggers) for each in own]
        return [case for case, count in zip(cases, counts, strict=True) if count == min(counts)]

    @property
    def share_of_steps(self) -> float:
        if self.steps is not None:
            return float(self.steps)
        if self.space.contract.equal_queries:  # a server's steps mix prompts with decoding
            return 0.0
        return 0.12 if self.graphs else 0.07 if self.stateful else 0.02


@dataclass(frozen=True)
class Round:
    """One run of Hypothesis. Its cases depend on nothing but these fields."""

    specialisation: Specialisation
    batches: Batches
    count: int
    seed: int
    part: int = 1  # the size limits are divided by this
    candidates: int = 0  # if more than `count`, so many are drawn, for `Rounds.chosen` to choose from

    def draw(self) -> list[Case]:
        specialisation = self.specialisation
        if self.part > 1:
            space, limits = specialisation.space, specialisation.space.limits
            small = replace(limits, flops=limits.flops / self.part, elements=limits.elements // self.part)
            specialisation = replace(specialisation, space=replace(space, limits=small))
        return examples_of(layouts(specialisation, self.batches), max(self.count, self.candidates), self.seed)


@dataclass
class _Compiled:
    """A specialisation that is a kernel of its own, so that all traits of layouts are new to it."""

    specialisation: Specialisation
    tried: Tried = field(default_factory=Tried)
    further_rounds: int = 0


class Rounds:
    """Plans the rounds of a campaign from its seed. `sources` may lose members between two rounds."""

    def __init__(self, sources: Sequence[Source], seed: int) -> None:
        self._sources, self._dice, self._planned = sources, random.Random(seed), 0
        self._dealers = {id(s): Dealer(s.space, self._dice, s.share_of_steps, s.graphs) for s in sources}
        self._tried = {id(source): Tried() for source in sources}  # the traits of layouts
        self._compiled: dict[int, _Compiled] = {}  # by id of the specialisation

    def new(self, costly: bool = False) -> tuple[Source, Round, bool]:
        """Plan a round on a new specialisation.

        Return its source, the round, and whether it is a retry, which may have settings that the backend
        has always declined so far.
        """
        source, number = self._dice.choice(self._sources), self._planned
        self._planned += 1
        dealer, retry = self._dealers[id(source)], self._planned % _RETRY_ONE_IN == 0
        part = _WARM_UP[number] if number < len(_WARM_UP) and not source.steps else 1
        count = min(MOST_IN_A_ROUND, 1 + number // _ROUNDS_OF_A_SIZE)
        batches: Batches = "ordinary"
        if part == 1:
            batches, count = dealer.batches(count)
        dealt = dealer.specialisation(batches, costly, lambda each: retry or not source.declines.avoids(each))
        if costly:
            self._compiled[id(dealt)] = _Compiled(dealt)
        candidates = _CANDIDATES if costly or number < _CHOSEN_ROUNDS else 0
        return source, Round(dealt, batches, count, self._dice.getrandbits(64), part, candidates), retry

    def further(self, source: Source, specialisation: Specialisation) -> Round:
        """Plan another round on a specialisation that has had one."""
        compiled = self._compiled.setdefault(id(specialisation), _Compiled(specialisation))
        compiled.further_rounds += 1
        early = compiled.further_rounds <= _CHOSEN_FURTHER_ROUNDS
        count, candidates = (_FURTHER_LAYOUTS // 2, MOST_IN_A_ROUND) if early else (_FURTHER_LAYOUTS, 0)
        batches, count = self._dealers[id(source)].batches(count, id(specialisation))
        return Round(specialisation, batches, count, self._dice.getrandbits(64), candidates=candidates)

    def chosen(self, source: Source, planned: Round, cases: list[Case]) -> list[Case]:
        """Return those of a round's drawn cases that are to run."""
        if not planned.candidates:
            return cases
        compiled = self._compiled.get(id(planned.specialisation))
        tried = compiled.tried if compiled else self._tried[id(source)]
        return tried.most_novel(
            cases, partial(layout_pairs, planned.specialisation, bool(compiled)), planned.count
        )

    def note_declined(self, source: Source, specialisation: Specialisation) -> None:
        """Note the first case that a backend declines of a specialisation."""
        if id(specialisation) in self._compiled:  # else the cases would depend on timing
            self._dealers[id(source)].note_declined(specialisation)


def stream(sources: Sequence[Source], seed: int) -> Iterator[Case]:
    """Yield the cases that a campaign draws for backends that neither compile nor decline."""
    rounds = Rounds(sources, seed)
    while True:
        source, planned, _ = rounds.new()
        yield from rounds.chosen(source, planned, planned.draw())
