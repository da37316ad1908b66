"""Chooses which features a drawn case has. Each feature draws its own values."""

from collections.abc import Collection, Sequence
from itertools import combinations

from checksame.attention import OPTIONAL, Feature, Shape
from checksame.attention.building import conflict
from checksame.attention.masks.window import Window
from checksame.backends import Contract
from checksame.basics.choices import Between, pick, rarely
from checksame.fuzz.settings import declared, kinds

Kinds = Sequence[type[Feature]]


def causal_choices(contract: Contract, chosen: Kinds) -> list[bool]:
    """List the values of `causal` that both the contract and the chosen features allow."""
    return [c for c in declared(contract, causal=True, non_causal=False) if conflict(chosen, c) is None]


def _offered(contract: Contract) -> list[type[Feature]]:
    return [kind for kind in OPTIONAL if getattr(contract, kind.name) and causal_choices(contract, [kind])]


def feature_pairs(contract: Contract) -> list[tuple[str, ...]]:
    """List the pairs of features that one case for this contract can have."""
    pairs = combinations(_offered(contract) if "paged" in kinds(contract) else [], 2)
    return [(a.name, b.name) for a, b in pairs if causal_choices(contract, [a, b])]


def named_features(names: Collection[str], shape: Shape) -> Kinds:
    """Return the features with these names, less any that a call of this shape cannot have."""
    return [kind for kind in OPTIONAL if kind.name in names and kind.suits(shape)]


def choose_features(between: Between, contract: Contract, at_once: int, shape: Shape, queries: int) -> Kinds:
    """Choose at most `at_once` features, in the registry's order. `queries` are the longest request's."""
    offered = [kind for kind in _offered(contract) if kind.suits(shape)]
    chosen: list[type[Feature]] = []
    if Window in offered:  # it has the most edge cases, above all past the first tile of rows
        offered.insert(0, Window)
    count = min(pick(between, [0, 0, 0, 0, 1, 1, 1, 2, 2, at_once]), at_once)
    if at_once and Window in offered and queries > 64 and rarely(between, 2):
        chosen.append(Window)

    def addable() -> list[type[Feature]]:
        return [kind for kind in offered if kind not in chosen and causal_choices(contract, [*chosen, kind])]

    while len(chosen) < count and (left := addable()):
        chosen.append(kind := pick(between, left))
        partners = [other for other in addable() if other.name in kind.often_with]
        if partners and len(chosen) < at_once and rarely(between, 2):
            chosen.append(pick(between, partners))
    return [kind for kind in OPTIONAL if kind in chosen]
