"""Chooses which attention options (window, soft cap, sinks and so on) a fuzzed kernel configuration uses.

Each option's own class picks its parameters, such as the window's size.
"""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import combinations

from checksame.attention import OPTIONAL, Feature
from checksame.attention.building import conflict
from checksame.backends import Contract
from checksame.basics.choices import Between, pick, rarely
from checksame.fuzz.draw.space import declared, kinds

Kinds = Sequence[type[Feature]]
_conflict: Callable[[Kinds, bool], str | None] = cache(conflict)  # asked hundreds of times in each draw


def causal_choices(contract: Contract, chosen: Kinds) -> list[bool]:
    """List the values of `causal` that both the contract and the chosen features allow."""
    return [
        c for c in declared(contract, causal=True, non_causal=False) if _conflict(tuple(chosen), c) is None
    ]


def offered(contract: Contract, case_kind: str | None = None) -> list[type[Feature]]:
    """List the features that the contract has for one kind of case, or by default for any."""
    served = {case_kind} if case_kind else set(kinds(contract))
    return [
        kind
        for kind in OPTIONAL
        if any(contract.declares(kind.name, each) for each in served.intersection(kind.kinds))
        and causal_choices(contract, [kind])
    ]


def with_companions(contract: Contract, chosen: Kinds, choices: Kinds) -> Kinds:
    """Add those of `choices` that the chosen features always come with."""
    for kind in choices:
        if kind not in chosen and any(kind.name in other.drawn_with for other in chosen):
            chosen = [*chosen, kind] if causal_choices(contract, [*chosen, kind]) else chosen
    return [kind for kind in OPTIONAL if kind in chosen]


def slides(kind: type[Feature]) -> bool:
    """Return whether the feature is a mask that leaves old keys behind. Those have the most edge cases."""
    return getattr(kind, "frees_pages", False)


def feature_pairs(contract: Contract) -> list[Kinds]:
    """List the pairs of features that one case for this contract can have."""
    pairs = (
        pair for each in dict.fromkeys(kinds(contract)) for pair in combinations(offered(contract, each), 2)
    )
    return [pair for pair in dict.fromkeys(pairs) if causal_choices(contract, pair)]


def choose_features(
    between: Between, contract: Contract, choices: Kinds, at_once: int, required: Kinds, wanted: Kinds
) -> Kinds:
    """Return the `required` features and some of `choices`, at most `at_once` in all.

    If any are `wanted`, only those are added, as far as they go with the rest.
    """
    chosen = list(required)

    def addable(some: Kinds) -> Kinds:
        room = len(chosen) < at_once
        left = [kind for kind in some if room and kind in choices and kind not in chosen]
        return [kind for kind in left if causal_choices(contract, [*chosen, kind])]

    for kind in wanted:
        chosen += addable([kind])
    count = 0 if wanted else pick(between, [0, 0, 0, 0, 1, 1, 1, 2, 2, at_once])
    while len(chosen) < count and (left := addable([*filter(slides, choices), *choices])):
        chosen.append(kind := pick(between, left))
        partners = addable([other for other in choices if other.name in kind.often_with])
        if partners and rarely(between, 2):
            chosen.append(pick(between, partners))
    return with_companions(contract, chosen, choices)
