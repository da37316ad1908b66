"""Chooses what a campaign tries next: which specialisation, and which kind of batch.

Independent random draws would leave some pairs of settings untried for long, so the choices take turns.
"""

import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any, TypeVar

from checksame.fuzz.cases import EXTREME_ONE_IN, Batches
from checksame.fuzz.draw.extremes import axes, giant_axes, wish_for
from checksame.fuzz.draw.features import Kinds, feature_pairs
from checksame.fuzz.draw.heads import STYLES
from checksame.fuzz.draw.machine import FOR_STEPS
from checksame.fuzz.draw.space import Space
from checksame.fuzz.draw.specialisation import Specialisation, Wish, draw_specialisation

_T = TypeVar("_T")
_CANDIDATES = 4  # drawn for each specialisation that is chosen
_MOST_TRIES = 10  # to find candidates that are wanted
_FEW_PAIRS = 3  # of features; chance alone brings up so few often enough
_GIANT_SPACING = 50  # the nth giant comes after 50 n^2 cases, since each takes seconds


class Dealer:
    """Chooses for one backend. `steps` is the share of batches that are sequences of a server's steps."""

    def __init__(self, space: Space, dice: random.Random, steps: float, graphs: bool) -> None:
        self._space, self._dice, self._steps, self._graphs = space, dice, steps, graphs
        self._waiting: dict[str, list[Any]] = {}  # by kind of choice: the options whose turn has not come
        self._covered = Counter[tuple[str, str]]()  # pairs of settings
        self._paired = Counter[str]()  # features, by how often they came up in a pair
        self._pairs_left: list[Kinds] = []
        self._dealt = self._turns = self._cases = self._giants = 0
        self._steps_due = dice.random()

    def batches(self, count: int) -> tuple[Batches, int]:
        """Choose the kind of batch for the next cases, and how many of them; at most `count`."""
        self._cases += count
        self._steps_due += self._steps
        if self._steps_due >= 1:
            self._steps_due -= 1
            return "graph steps" if self._graphs else "steps", count
        giants = giant_axes(self._space.contract, self._space.limits)
        if giants and self._cases >= _GIANT_SPACING * (self._giants + 1) ** 2:
            self._giants += 1
            return self._next("giants", giants), 1
        self._turns += 1
        if self._turns % EXTREME_ONE_IN == 1:
            return self._next("axes", axes(self._space.contract)), count
        return "ordinary", count

    def specialisation(
        self, batches: Batches, costly: bool, wanted: Callable[[Specialisation], bool]
    ) -> Specialisation:
        """Draw several specialisations for the batches; return the one with the least tried setting pairs.

        Where each is `costly` to compile, few will be tried, so most of them get two features.
        """
        self._dealt += 1
        for _ in range(_MOST_TRIES):
            wish = self._wish(batches, costly)
            drawn = [draw_specialisation(self._dice.randint, self._space, wish) for _ in range(_CANDIDATES)]
            if candidates := list(filter(wanted, drawn)):
                break
        # Wide heads take several times as long to compile. Whether the first one compiles is not known yet.
        narrow = self._dealt == 1 or (costly and self._dealt % 3 != 0)
        best = max(candidates or drawn, key=lambda each: (narrow and _is_narrow(each), self._rarity(each)))
        self._covered.update(_pairs(best))
        return best

    def _wish(self, batches: Batches, costly: bool) -> Wish:
        if batches == "ordinary":
            wish = Wish(self._next("styles", STYLES))
        elif batches == "steps" or batches == "graph steps":
            wish = FOR_STEPS
        else:
            wish = wish_for(batches, self._space.contract)
        due = self._dealt % 5 != 0 if costly else self._dealt % 3 == 0 and batches == "ordinary"
        if due and not wish.features and self._space.options_at_once > 1:
            return replace(wish, features=self._next_pair())
        return wish

    def _next_pair(self) -> Kinds:
        """Choose the next pair of features: first those that often go wrong together, then the least used."""
        if not self._pairs_left:
            self._pairs_left = feature_pairs(self._space.contract)
            if len(self._pairs_left) <= _FEW_PAIRS:
                self._pairs_left = []
                return ()
            self._dice.shuffle(self._pairs_left)

        def rank(pair: Kinds) -> tuple[bool, int]:
            a, b = pair
            related = a.name in b.often_with or b.name in a.often_with
            return not related, self._paired[a.name] + self._paired[b.name]

        self._pairs_left.remove(pair := min(self._pairs_left, key=rank))
        self._paired.update(kind.name for kind in pair)
        return pair

    def _next(self, choice: str, options: Sequence[_T]) -> _T:
        """Pick a random option, but repeat none before all have had their turn."""
        if not (left := self._waiting.setdefault(choice, [])):
            left += options
        option: _T = left.pop(self._dice.randrange(len(left)))
        return option

    def _rarity(self, specialisation: Specialisation) -> float:
        pairs = _pairs(specialisation)
        return sum(1 / (1 + self._covered[pair]) for pair in pairs) / len(pairs)


def _is_narrow(specialisation: Specialisation) -> bool:
    return bool(specialisation.keys["head_dim"] <= 128)


def _pairs(specialisation: Specialisation) -> list[tuple[str, str]]:
    """List the pairs of a specialisation's settings. Values that kernels treat alike count as one."""
    keys = specialisation.keys
    size, group = keys["page_size"], keys["q_heads"] // keys["kv_heads"]
    settings = [
        keys["dtype"],
        f"dim {keys['head_dim']}/{keys['v_head_dim']}",
        f"group {group if group <= 8 else _size_class(group, 16)}",
        f"several KV heads: {keys['kv_heads'] > 1}",
        f"page {size if size in (1, 16) else _size_class(size, 32)}",
        f"causal: {keys['causal']}",
        keys.get("layout", "NHD"),
        *([feature.name for feature in specialisation.features] or ["no feature"]),
    ]
    return list(combinations(settings, 2))


def _size_class(number: int, small: int) -> str:
    return f"{'small' if number <= small else 'large'}, {'odd' if number & (number - 1) else 'power of two'}"
