"""Pairs the calls of a module that runs several times in a row, in an order that may differ between runs.

Gemma's rotary embedding runs once for each kind of layer, in the order of a Python set.
"""

import math
from collections import defaultdict
from itertools import permutations

import numpy as np

from checksame.dumps.dtypes import decode
from checksame.dumps.entries import Dump, Entry, Key

_MOST_CALLS, _ELEMENTS = 4, 4096
_CLOSER = 0.1  # another order is taken only if it leaves this share of the distance


def order_repeated_calls(a: Dump, b: Dump) -> None:
    """Renumber B's occurrences where another order of them matches A's values."""
    others = _back_to_back(b)
    for key, own in _back_to_back(a).items():
        other = others.get(key, [])
        if len(other) != len(own):
            continue
        distances = np.array([[_distance(x, y) for y in other] for x in own])
        order = min(permutations(range(len(own))), key=lambda order: distances[range(len(own)), order].sum())
        if distances[range(len(own)), order].sum() < _CLOSER * distances.trace():
            for entry, at in zip(own, order, strict=True):
                other[at].key = other[at].key._replace(occurrence=entry.key.occurrence)


def _back_to_back(dump: Dump) -> dict[Key, list[Entry]]:
    """Return the repeated tensors between whose calls no other module ran."""
    repeated = {e.key._replace(occurrence=0) for e in dump.entries if e.key.occurrence}
    if not repeated:
        return {}
    groups: dict[Key, list[int]] = defaultdict(list)
    for at, entry in enumerate(dump.entries):
        if entry.is_float and (key := entry.key._replace(occurrence=0)) in repeated:
            groups[key].append(at)
    found = {}
    for key, places in groups.items():
        module = key.name.rstrip("0123456789").removesuffix(".")
        between = (dump.entries[at].key.name for at in range(places[0], places[-1]))
        if len(places) <= _MOST_CALLS and all(name.startswith(module) for name in between):
            found[key] = [dump.entries[at] for at in places]
    return found


def _distance(a: Entry, b: Entry) -> float:
    """Return the L2 distance between two tensors' last `_ELEMENTS` elements, or inf if their sizes differ.

    The first elements would not tell RoPE tables apart, since all are equal at position 0.
    """
    if (size := math.prod(a.shape)) != math.prod(b.shape):
        return math.inf
    x, y = (decode(entry.load().flat(max(size - _ELEMENTS, 0), size), entry.dtype) for entry in (a, b))
    return float(np.linalg.norm(np.nan_to_num(x.astype(float) - y)))
