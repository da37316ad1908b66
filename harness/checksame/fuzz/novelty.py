"""Picks, among drawn candidates, those that bring the most pairs of traits that a campaign has not tried.

Most faults need only one or two conditions at once. Independent draws would repeat the common pairs, and
leave the rare ones untried for long.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from itertools import combinations, combinations_with_replacement
from typing import TypeVar

from checksame.attention import Feature, Keeps
from checksame.fuzz.draw.features import slides
from checksame.fuzz.draw.settings import value_patterns
from checksame.fuzz.draw.specialisation import Specialisation
from checksame.fuzz.reach import edges
from checksame.problem import Case

_T = TypeVar("_T")
Pair = tuple[str, str]  # sorted; a single trait is paired with itself
Pairs = Mapping[Pair, float]  # each with its weight

_ALONE = 4.0  # the weight of a trait alone, over that of one of its pairs
_MAJOR = 3.0  # the weight of a feature or of the heads' mapping, over that of another setting
_TWO_FEATURES, _RELATED = 4.0, 24.0  # their further weight, and if they often go wrong together
# The further weight of a window, which has the most edges; of bf16, which has the widest range; and of one
# query for each request. A kernel that needs equal queries is made for decode, and servers run that most.
_FIRST = 1.5
# A feature that lacks one of these hides some faults of any other: a window those of long sums, for example.
_TELLING = (Keeps.LONG_SUMS, Keeps.EQUAL_SCORES)
_TELLING_VALUES = 3.0  # the further weight of a value pattern that brings out a feature's faults
_LONG = 512  # keys, from which kernels split a request by themselves


class Tried:
    """Counts how often each pair of traits has been chosen."""

    def __init__(self) -> None:
        self._counts: dict[Pair, float] = defaultdict(float)

    def novelty(self, pairs: Pairs) -> float:
        counts = self._counts
        return sum(weight / (1 + counts.get(pair, 0)) ** 2 for pair, weight in pairs.items())

    def most_novel(self, candidates: Sequence[_T], pairs_of: Callable[[_T], Pairs], count: int) -> list[_T]:
        """Choose `count` candidates, one by one, and count their pairs as tried."""
        left = [(each, pairs_of(each)) for each in candidates]
        chosen: list[_T] = []
        while left and len(chosen) < count:
            best, pairs = left.pop(max(range(len(left)), key=lambda at: self.novelty(left[at][1])))
            self.add(pairs, 1)
            chosen.append(best)
        return chosen

    def add(self, pairs: Pairs, times: float) -> None:
        for pair in pairs:
            self._counts[pair] += times


def specialisation_pairs(specialisation: Specialisation) -> Pairs:
    """Weigh the pairs of a specialisation's settings. Values that kernels treat alike count as one."""
    keys, features = specialisation.keys, specialisation.features
    size, group = keys["page_size"], keys["q_heads"] // keys["kv_heads"]
    settings = [
        keys["dtype"],
        f"dim {keys['head_dim']}/{keys['v_head_dim']}",
        f"page {size if size in (1, 16) else _size_class(size, 32)}",
        f"causal: {keys['causal']}",
        f"split: {keys['splits'] > 1}",
        keys.get("layout", "NHD"),
        *([f"group {group}"] if group <= 8 else []),
        *filter(None, [specialisation.model]),
    ]
    by_label = {_label(feature): feature for feature in features}
    major = [
        keys["kind"],
        *by_label,
        *(keeps.name for keeps in _TELLING if all(keeps in feature.keeps for feature in features)),
        f"group {group > 1 and _size_class(group, 16)}, several KV heads: {keys['kv_heads'] > 1}",
        *([f"decode: {specialisation.queries == 1}"] if specialisation.queries else []),
    ]
    pairs = _weighed(dict.fromkeys(settings, 1.0) | dict.fromkeys(major, _MAJOR))
    total = sum(pairs.values())  # or more features would always win
    for a, b in combinations(sorted(by_label), 2):
        related = by_label[a].name in by_label[b].often_with or by_label[b].name in by_label[a].often_with
        pairs[a, b] *= _RELATED if related else _TWO_FEATURES
    first = {"bf16", "decode: True", *(label for label, feature in by_label.items() if slides(type(feature)))}
    return {pair: weight / total * _FIRST ** len(first.intersection(pair)) for pair, weight in pairs.items()}


def _label(feature: Feature) -> str:
    """Name a feature with its switches that are on, since each selects other code."""
    return " ".join([feature.name, *(key for key, value in feature.settings().items() if value is True)])


def layout_pairs(specialisation: Specialisation, costly: bool, case: Case) -> Pairs:
    """Weigh the pairs of a case's edges, values and checks. A feature counts only where it has an effect.

    A `costly` specialisation may be the only one with its features, so their telling values weigh more.
    """
    idle = {feature.name for feature in specialisation.features} - set(acting(specialisation, case))
    traits = [*case.features - idle, *edges(case)]
    present = {
        "decode": 1 in case.qo_lens,
        "several requests": len(case.requests) > 1,
        "split": case.splits > 1 or (not case.splits and max(case.kv_lens) > _LONG),
    }
    traits += [name for name, there in present.items() if there]
    # A case has many edges, but one value pattern and one check. Those weigh as much as they are likely.
    telling = costly and any(case.values in feature.telling_values for feature in specialisation.features)
    likely = value_patterns(specialisation, 0).count(case.values)
    own = {f"values {case.values}": likely * (_TELLING_VALUES if telling else 1.0)}
    own |= {check: specialisation.space.checks.count(check) for check in case.checks}
    return _weighed(dict.fromkeys(traits, 1.0) | own)


def acting(specialisation: Specialisation, case: Case) -> list[str]:
    """Name the features that some request of the case is long enough to feel."""
    return [
        feature.name
        for feature in specialisation.features
        if any(r.keys > feature.reach and r.queries > feature.query_reach for r in case.requests)
    ]


def _weighed(traits: Mapping[str, float]) -> dict[Pair, float]:
    pairs = combinations_with_replacement(sorted(traits), 2)
    return {(a, b): traits[a] * (_ALONE if a == b else traits[b]) for a, b in pairs}


def _size_class(number: int, small: int) -> str:
    return f"{'small' if number <= small else 'large'}, {'odd' if number & (number - 1) else 'power of two'}"
