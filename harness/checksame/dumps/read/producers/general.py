"""The general rule: a file's path, and the path of each value inside it, say what the value is."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from checksame.dumps import names
from checksame.dumps.entries import Dump, DumpProblem, Entry, Key
from checksame.dumps.read.formats import Unreadable
from checksame.dumps.read.formats.safetensors_files import Unordered
from checksame.dumps.tensors import Lazy


def add(dump: Dump, file: str, key: Key, tree: Any) -> list[Entry]:
    """Adds the file's values to the dump, and returns them."""
    found = []
    if type(tree) is Unordered and len(tree) == 1 and next(iter(tree)) in ("data", "tensor", key.name):
        tree = next(iter(tree.values()))  # the format cannot hold a bare tensor
    for path, leaf in leaves(tree):
        inner = names.key_of(path, key) if path else key
        if isinstance(leaf, Unreadable):
            dump.problems.append(
                DumpProblem(dump.side, file, f"{path}: {leaf}" if path else str(leaf), inner)
            )
        else:
            found.append(Entry(inner, _comparable(leaf), file, bare=not path))
    if type(tree) is dict and _runs_through_layers(found):
        for sequence, entry in enumerate(found, len(dump.entries)):
            entry.sequence = sequence
    dump.entries += found
    return found


def leaves(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(tree, dict | list) or not tree:
        yield path, tree
        return
    for name, child in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield from leaves(child, f"{path}.{name}" if path else str(name))


def _comparable(leaf: Any) -> Lazy | str:
    if isinstance(leaf, Lazy):
        return leaf
    if isinstance(leaf, float) or (isinstance(leaf, int) and abs(leaf) < 1 << 63):
        return Lazy.of(np.array(leaf))
    return hex(leaf) if isinstance(leaf, int) else repr(leaf)


def _runs_through_layers(entries: list[Entry]) -> bool:
    """Return whether the entries seem to be in execution order: by step and layer, but not sorted by name.

    Hooks fill a dict as the model runs. A dict that was sorted as text says nothing about that order.
    """
    places = [(entry.key.step or 0, entry.key.layer) for entry in entries if entry.key.layer is not None]
    found = [entry.key.name for entry in entries]
    return len(set(places)) > 1 and places == sorted(places) and found != sorted(found)
