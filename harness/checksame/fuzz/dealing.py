"""Chooses what a campaign tries next: which specialisation, and which kind of batch.

Independent random draws would leave some pairs of settings untried for long, so the choices take turns.
"""

import random
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from checksame.fuzz.cases import EXTREME_ONE_IN, Batches
from checksame.fuzz.draw.extremes import axes, giant_axes, wish_for
from checksame.fuzz.draw.features import Kinds, feature_pairs, offered
from checksame.fuzz.draw.heads import STYLES
from checksame.fuzz.draw.machine import FOR_STEPS
from checksame.fuzz.draw.space import Space
from checksame.fuzz.draw.specialisation import Specialisation, Wish, draw_specialisation
from checksame.fuzz.novelty import Tried, specialisation_pairs

_T = TypeVar("_T")
_CANDIDATES = 4  # drawn for each specialisation that is chosen
_COSTLY_CANDIDATES = 100  # likewise, where that one takes seconds to compile
_MOST_TRIES = 10  # to find candidates that are wanted
_PAIR_ONE_IN = 3  # specialisations that compile nothing
_FEW_PAIRS = 3  # of features; chance alone brings up so few often enough
_EARLY_EXTREME_ONE_IN = 4  # until each axis has had a turn
_GIANT_SPACING = 50  # the nth giant comes after 50 n^2 cases, since each takes seconds
_DECLINED_SHARE = 0.25  # of a try, for a specialisation that the backend declines


class Dealer:
    """Chooses for one backend. `steps` is the share of batches that are sequences of a server's steps."""

    def __init__(self, space: Space, dice: random.Random, steps: float, graphs: bool) -> None:
        self._space, self._dice, self._steps, self._graphs = space, dice, steps, graphs
        self._waiting: dict[Hashable, list[Any]] = {}  # by kind of choice: options whose turn has not come
        self._tried = Tried()
        self._pairs = feature_pairs(space.contract) if space.options_at_once > 1 else []
        self._dealt = self._extremes = self._until_extreme = self._cases = self._giants = 0
        self._steps_due = dice.random()

    def batches(self, count: int, owner: Hashable = None) -> tuple[Batches, int]:
        """Choose the kind of batch for the next cases, and how many of them; at most `count`.

        The extremes take their turns separately for each `owner`.
        """
        self._cases += count
        self._steps_due += self._steps
        if self._steps_due >= 1:
            self._steps_due -= 1
            return "graph steps" if self._graphs else "steps", count
        giants = giant_axes(self._space.contract, self._space.limits)
        if giants and self._cases >= _GIANT_SPACING * (self._giants + 1) ** 2:
            self._giants += 1
            return self._next("giants", giants), 1
        self._until_extreme -= 1
        if self._until_extreme <= 0:
            self._extremes += 1
            early = self._extremes < len(every := axes(self._space.contract))
            self._until_extreme = _EARLY_EXTREME_ONE_IN if early else EXTREME_ONE_IN
            return self._next(("axes", owner), every), count
        return "ordinary", count

    def specialisation(
        self, batches: Batches, costly: bool, wanted: Callable[[Specialisation], bool]
    ) -> Specialisation:
        """Draw several specialisations for the batches; return the one with the least tried setting pairs.

        Where each is `costly` to compile, few will be tried, so it is chosen from many more.
        """
        self._dealt += 1
        costly |= self._dealt == 1  # whether the first one compiles is not known yet
        for _ in range(_MOST_TRIES):
            wishes = self._all_wishes(batches) if costly else self._few_wishes(batches)
            drawn = [draw_specialisation(self._dice.randint, self._space, wish) for wish in wishes]
            if candidates := list(filter(wanted, drawn)):
                break
        candidates = candidates or drawn
        if costly and self._dealt % 4:  # wide heads and large pages take several times as long to compile
            candidates = list(filter(_is_small, candidates)) or candidates
        return self._tried.most_novel(candidates, specialisation_pairs, 1)[0]

    def note_declined(self, specialisation: Specialisation) -> None:
        """Let the settings of a declined specialisation come up again soon, with other values."""
        self._tried.add(specialisation_pairs(specialisation), _DECLINED_SHARE - 1)

    def _few_wishes(self, batches: Batches) -> list[Wish]:
        wish = self._wish(batches)
        if self._dealt % _PAIR_ONE_IN == 0 and batches == "ordinary" and len(self._pairs) > _FEW_PAIRS:
            wish = replace(wish, features=self._next("pairs", self._pairs))
        return [wish] * _CANDIDATES

    def _all_wishes(self, batches: Batches) -> list[Wish]:
        """List wishes for every pair of features, every feature alone, and whatever chance brings."""
        choices: list[Kinds] = [*self._pairs, *([kind] for kind in offered(self._space.contract)), ()]
        self._dice.shuffle(choices)
        choices.sort(key=len, reverse=True)  # the first of equally good candidates is taken
        wishes = ((self._wish(batches), each) for each in choices * -(-_COSTLY_CANDIDATES // len(choices)))
        return [replace(wish, features=[*wish.features, *each]) for wish, each in wishes]

    def _wish(self, batches: Batches) -> Wish:
        if batches == "ordinary":
            return Wish(self._next("styles", STYLES))
        if batches == "steps" or batches == "graph steps":
            return FOR_STEPS
        return wish_for(batches, self._space.contract)

    def _next(self, choice: Hashable, options: Sequence[_T]) -> _T:
        """Pick a random option, but repeat none before all have had their turn."""
        if not (left := self._waiting.setdefault(choice, [])):
            left += options
        option: _T = left.pop(self._dice.randrange(len(left)))
        return option


def _is_small(specialisation: Specialisation) -> bool:
    return bool(specialisation.keys["head_dim"] <= 128 and specialisation.keys["page_size"] <= 128)
