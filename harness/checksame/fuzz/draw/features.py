"""Chooses which features a specialisation has. Each feature draws its own values."""

from collections.abc import Sequence
from itertools import combinations

from checksame.attention import OPTIONAL, Feature
from checksame.attention.building import conflict
from checksame.backends import Contract
from checksame.basics.choices import Between, pick, rarely
from checksame.fuzz.draw.space import declared

Kinds = Sequence[type[Feature]]


def causal_choices(contract: Contract, chosen: Kinds) -> list[bool]:
    """List the values of `causal` that both the contract and the chosen features allow."""
    return [c for c in declared(contract, causal=True, non_causal=False) if conflict(chosen, c) is None]


def offered(contract: Contract) -> list[type[Feature]]:
    return [kind for kind in OPTIONAL if getattr(contract, kind.name) and causal_choices(contract, [kind])]


def slides(kind: type[Feature]) -> bool:
    """Return whether the feature is a mask that leaves old keys behind. Those have the most edge cases."""
    return getattr(kind, "frees_pages", False)


def feature_pairs(contract: Contract) -> list[Kinds]:
    """List the pairs of features that one case for this contract can have."""
    return [pair for pair in combinations(offered(contract), 2) if causal_choices(contract, pair)]


def choose_features(
    between: Between, contract: Contract, choices: Kinds, at_once: int, required: Kinds, wanted: Kinds
) -> Kinds:
    """Return the `required` features and some of `choices`, at most `at_once` in all.

    If any are `wanted`, only those are added, as far as they go with the rest.
    """
    chosen = list(required)

    def addable(kinds: Kinds) -> Kinds:
        room = len(chosen) < at_once
        left = [kind for kind in kinds if room and kind in choices and kind not in chosen]
        return [kind for kind in left if causal_choices(contract, [*chosen, kind])]

    for kind in wanted:
        chosen += addable([kind])
    count = 0 if wanted else pick(between, [0, 0, 0, 0, 1, 1, 1, 2, 2, at_once])
    while len(chosen) < count and (left := addable([*filter(slides, choices), *choices])):
        chosen.append(kind := pick(between, left))
        partners = addable([other for other in choices if other.name in kind.often_with])
        if partners and rarely(between, 2):
            chosen.append(pick(between, partners))
    return [kind for kind in OPTIONAL if kind in chosen]
