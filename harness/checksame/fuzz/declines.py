"""Learns which settings a backend keeps declining, so that a campaign can stop drawing them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import combinations
from typing import Any

from checksame.fuzz.draw.specialisation import Specialisation
from checksame.problem import Case

Settings = tuple[str, ...]  # sorted; one or two, or for a shape its dtype, dim, page size and group
_PATIENCE = 6  # shapes declined with some settings, and none served, before those settings are avoided


class Declines:
    """What one backend has declined, by each setting and each pair of settings."""

    def __init__(self) -> None:
        self._served: set[Settings] = set()
        self._declined: dict[Settings, set[Settings]] = defaultdict(set)  # the shapes that had them
        self._avoided: set[Settings] = set()

    def note(self, case: Case, declined: bool) -> None:
        combined = _combined(_of_case(case))
        if declined:
            for settings in combined - self._served:
                # Many layouts of one shape count once: they cannot tell which of its settings is the cause.
                self._declined[settings].add(tuple(_named(vars(case))))
                if len(self._declined[settings]) >= _PATIENCE:
                    self._avoided.add(settings)
        else:
            self._served |= combined
            self._avoided -= combined

    def avoids(self, what: Case | Specialisation) -> bool:
        """Return whether it has settings that were only ever declined, by a backend that serves others."""
        if not (self._avoided and self._served):
            return False
        if isinstance(what, Case):
            return not self._avoided.isdisjoint(_combined(_of_case(what)))
        flags = [what.keys["kind"], "causal" if what.keys["causal"] else "non_causal"]
        flags += [feature.name for feature in what.features]
        return not self._avoided.isdisjoint(_combined([*_named(what.keys), *flags]))

    def avoided(self) -> list[str]:
        """Name what is avoided, the most often declined first. A pair is left out if one half is named."""
        avoided = self._avoided if self._served else set()
        least = [each for each in avoided if len(each) == 1 or avoided.isdisjoint((one,) for one in each)]
        return [
            " with ".join(each) for each in sorted(least, key=lambda each: (-len(self._declined[each]), each))
        ]


def _of_case(case: Case) -> list[str]:
    return [*_named(vars(case)), *case.features]


def _named(keys: Mapping[str, Any]) -> list[str]:
    group = keys["q_heads"] // keys["kv_heads"]
    return [keys["dtype"], f"head dim {keys['head_dim']}", f"page size {keys['page_size']}", f"group {group}"]


def _combined(settings: Iterable[str]) -> set[Settings]:
    ordered = sorted(settings)
    return {*combinations(ordered, 1), *combinations(ordered, 2)}
