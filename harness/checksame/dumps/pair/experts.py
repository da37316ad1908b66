"""Prepares the tensors of mixture-of-experts layers: a token's experts are a set, in whatever order."""

import math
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


def sort_choices(a: Dump, b: Dump) -> None:
    """Sort each token's experts, and move their weights with them.

    If only one side dumped the experts, the weights of both are sorted by size.
    """
    choices = [
        {_place(entry): entry.value for entry in reversed(dump.entries) if is_choice(entry)}
        for dump in (a, b)
    ]
    layers = [{place[1] for place in own} for own in choices]
    counts = {(place[1], place[-1][-1]) for own in choices for place in own}  # layers, each with its k
    if not counts:
        return
    for dump, own in zip((a, b), choices, strict=True):
        for entry in dump.entries:
            value, layer = entry.value, entry.key.layer
            if not isinstance(value, Lazy) or len(value.shape) < 2 or (layer, value.shape[-1]) not in counts:
                continue
            if is_choice(entry) or (
                names.is_of_router(entry.key.name) and not all(layer in x for x in layers)
            ):
                entry.value = _sorted(value, by=value)
            elif isinstance(chosen := own.get(_place(entry)), Lazy):
                entry.value = _sorted(value, by=chosen)


def _place(entry: Entry) -> tuple:
    return entry.key.step, entry.key.layer, entry.key.rank, entry.key.occurrence, entry.shape


def _sorted(value: Lazy, by: Lazy) -> Lazy:
    def read() -> np.ndarray:
        return np.take_along_axis(value.load().raw, by.load().numbers().argsort(axis=-1), axis=-1)

    return replace(value, read=read)


def drop_grouped_rows(a: Dump, b: Dump) -> list[Entry]:
    """Remove and return what was computed inside the experts. Its rows are grouped by expert, in any order.

    They stay if the layer has no later tensor that would show a fault in them.
    """
    if not any("experts" in entry.key.name for dump in (a, b) for entry in dump.entries):
        return []
    dropped = []
    outer = {e.key.layer for e in a.entries if names.is_after_experts(e.key.name) and not _ends_experts(e)}
    for dump in (a, b):
        # The experts' own result is grouped too if it has more rows than the router's.
        tokens = {e.key[:2]: _rows(e) for e in dump.entries if names.is_router_logits(e.key.name)}
        grouped = {
            id(e)
            for e in dump.entries
            if names.is_inside_experts(e.key.name)
            or (_ends_experts(e) and _rows(e) > tokens.get(e.key[:2], math.inf))
        }
        if grouped:
            later = outer | {e.key.layer for e in dump.entries if _ends_experts(e) and id(e) not in grouped}
            grouped &= {id(e) for e in dump.entries if e.key.layer in later}
            dropped += [e for e in dump.entries if id(e) in grouped]
            dump.entries = [e for e in dump.entries if id(e) not in grouped]
    return dropped


def _ends_experts(entry: Entry) -> bool:
    return entry.key.name.endswith(".experts")


def _rows(entry: Entry) -> int:
    return math.prod(entry.shape[:-1])
