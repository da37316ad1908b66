"""The endless supply of a campaign's cases.

Hypothesis follows each fresh example with several near copies, and favours the ends of ranges. That finds
coincidences, but covers ground slowly; so most cases make the same choices evenly, from a seeded generator.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import hypothesis
from hypothesis.stateful import run_state_machine_as_test

from checksame.fuzz.cases import EXTREME_ONE_IN, Space, cases, draw_case, draw_extreme
from checksame.fuzz.extremes import axes
from checksame.fuzz.features import feature_pairs
from checksame.fuzz.machine import draw_serving, server_machine
from checksame.problem import Case

# Parts of the limits: a slow kernel shows its pace before a large case.
_WARM_UP = (64, 64, 16, 16, 16, 4, 4, 4)
_EVEN = 400  # examples between two of Hypothesis's rounds
_ROUND = 40
_PAIR_ONE_IN = 3
_FEW_PAIRS = 3  # that chance alone brings up often enough
_LIVES = 6  # of the state machine, in a round


@dataclass(frozen=True)
class Source:
    space: Space
    stateful: bool  # the backend plans, appends or has a workspace, so sequences deserve more turns
    graphs: bool
    steps: bool | None = None  # only sequences of steps, or only single calls; None: both


class _Dealer:
    """Takes extremes and pairs of options in shuffled turns, so that none waits long by bad luck."""

    def __init__(self, dice: random.Random) -> None:
        self._dice = dice
        self._decks: dict[tuple[int, str], list[Any]] = {}

    def draw(self, space: Space, number: int) -> Case:
        if number % EXTREME_ONE_IN == 0:
            return draw_extreme(self._dice.randint, space, self._next(space, "axes", axes(space.contract)))
        pairs = feature_pairs(space.contract) if space.options_at_once > 1 else []
        if number % _PAIR_ONE_IN == 1 and len(pairs) > _FEW_PAIRS:
            return draw_case(self._dice.randint, space, self._next(space, "pairs", pairs))
        return draw_case(self._dice.randint, space)

    def _next(self, space: Space, name: str, cards: Sequence[Any]) -> Any:
        if not (deck := self._decks.setdefault((id(space), name), [])):
            deck += cards
        return deck.pop(self._dice.randrange(len(deck)))


def stream(sources: Sequence[Source], seed: int) -> Iterator[Case]:
    """`sources` may lose members between two cases."""
    dice = random.Random(seed)
    for part in _WARM_UP:
        if (source := dice.choice(sources)).steps is not True:
            limits = source.space.limits
            small = replace(limits, flops=limits.flops / part, elements=limits.elements // part)
            yield draw_case(dice.randint, replace(source.space, limits=small))
    dealer = _Dealer(dice)
    while True:
        for number in range(_EVEN):
            source = dice.choice(sources)
            by_chance = dice.random() < (0.12 if source.graphs else 0.07 if source.stateful else 0.02)
            if by_chance if source.steps is None else source.steps:
                yield draw_serving(dice.randint, source.space, source.graphs)
            else:
                yield dealer.draw(source.space, number)
        yield from _hypothesis_round(dice.choice(sources), dice.getrandbits(64))


def _settings(examples: int) -> hypothesis.settings:
    return hypothesis.settings(
        max_examples=examples,
        stateful_step_count=12,
        derandomize=False,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )


def _hypothesis_round(source: Source, seed: int) -> list[Case]:
    drawn: list[Case] = []

    @hypothesis.seed(seed)
    @_settings(_ROUND)
    @hypothesis.given(cases(**vars(source.space)))
    def collect(case: Case) -> None:
        drawn.append(case)

    if not source.steps:
        collect()
    if source.steps is not False:
        machine = hypothesis.seed(seed)(server_machine(drawn.append, source.space, source.graphs))
        run_state_machine_as_test(machine, settings=_settings(_LIVES))
    return drawn
