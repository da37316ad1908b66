"""Prepares the tensors of mixture-of-experts layers: a token's experts are a set, in whatever order."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from checksame.dumps import names
from checksame.dumps.entries import Dump, Entry
from checksame.dumps.tensors import Lazy

_MOST_CHOSEN = 64


def is_choice(entry: Entry) -> bool:
    """Return whether this tensor holds the experts that a router chose, as [tokens, k]."""
    is_list = "int" in entry.dtype and len(entry.shape) > 1 and entry.shape[-1] <= _MOST_CHOSEN
    return is_list and entry.key.layer is not None and names.is_of_router(entry.key.name)


def has_routers(dump: Dump) -> bool:
    return any(names.is_router_logits(entry.key.name) or is_choice(entry) for entry in dump.entries)


def sort_choices(dump: Dump) -> None:
    """Sort each token's experts, and the weights that go with them."""
    choices: dict[tuple, set] = defaultdict(set)
    for entry in filter(is_choice, dump.entries):
        choices[entry.key.step, entry.key.layer].add(entry.shape)
    for entry in dump.entries if choices else ():
        if entry.shape in choices.get(entry.key[:2], ()) and isinstance(entry.value, Lazy):
            entry.value = _sorted(entry.value)


def _sorted(value: Lazy) -> Lazy:
    def read() -> np.ndarray:
        tensor = value.load()
        return np.take_along_axis(tensor.raw, tensor.numbers().argsort(axis=-1), axis=-1)

    return replace(value, read=read)


def drop_grouped_rows(a: Dump, b: Dump) -> list[Entry]:
    """Remove and return what was computed inside the experts. Its rows are grouped by expert, in any order.

    They stay if the layer has no later tensor that would show a fault in them.
    """
    inside = [e for dump in (a, b) for e in dump.entries if names.is_inside_experts(e.key.name)]
    outer = {e.key.layer for e in a.entries if inside and names.is_after_experts(e.key.name)}
    dropped = [entry for entry in inside if entry.key.layer in outer]
    for dump in (a, b) if dropped else ():
        dump.entries = [
            e for e in dump.entries if not (e.key.layer in outer and names.is_inside_experts(e.key.name))
        ]
    return dropped
