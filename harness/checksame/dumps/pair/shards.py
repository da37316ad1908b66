"""Brings tensor-parallel ranks together: shards are joined or summed, and replicas are each compared."""

import math
import re
from collections import defaultdict
from dataclasses import replace

import numpy as np

from checksame.dumps.dtypes import FLOATS, storage_of
from checksame.dumps.entries import Dump, DumpProblem, Entry, Key
from checksame.dumps.options import Options
from checksame.dumps.pair.shapes import common_shape, with_axes
from checksame.dumps.tensors import PIECE, Lazy, Shape, scratch

Group = dict[int | None, Entry]  # one tensor's entries, by rank
_AXIS = re.compile(r"(\([^)]*\)|[^\s\[]+)(?:\[([^\]]*)\])?")
_TENSOR_PARALLEL = re.compile(r"(?:attn_|moe_)?tp|sp")


def gather_ranks(a: Dump, b: Dump, options: Options) -> None:
    """Rewrites both dumps' entries so that their ranks pair up."""
    worlds = [{entry.key.rank for entry in dump.entries} for dump in (a, b)]
    if all(len(world) <= 1 for world in worlds):
        if worlds[0] == worlds[1] or None in worlds[0] | worlds[1] or a.world_size != b.world_size:
            for entry in (*a.entries, *b.entries):
                entry.key = entry.key._replace(rank=None)
        return
    groups_a, groups_b = _groups(a), _groups(b)
    shared = [key for key in groups_a if key in groups_b]
    # Fewer ranks on one side are lost files, unless something shows that it ran with another parallelism.
    resharded = worlds[0] != worlds[1] and (
        {None} in worlds
        or a.world_size != b.world_size
        or bool(options.shards)
        or any(_split_differently(groups_a[key], groups_b[key]) for key in shared)
    )
    usual = [_usual_ranks(groups) for groups in (groups_a, groups_b)]
    # Where the runs have other steps, a tensor is gathered as it would be for the other side's namesake.
    namesakes = [{key[1:]: g for key, g in groups.items() if resharded} for groups in (groups_a, groups_b)]
    for key in dict.fromkeys([*groups_a, *groups_b]) if resharded else shared:
        sides = [
            own.get(key) or any_step.get(key[1:], {})
            for own, any_step in zip((groups_a, groups_b), namesakes, strict=True)
        ]
        if any(
            len(group) < most.get((key.layer, key.name), 1) for group, most in zip(sides, usual, strict=True)
        ):
            continue  # a rank's file is lost: the rest pair by rank
        how = options.shards.get(key.name, next(iter(sides[0].values())).file)
        try:
            gathered = _gathered(key, sides, how, resharded)
        except ValueError as error:
            a.problems.append(DumpProblem(None, str(key), f"its shards cannot be put together: {error}", key))
            gathered = [{}, {}]
        for groups, group in zip((groups_a, groups_b), gathered, strict=True):
            groups.update({key: group} if key in groups else {})
    for dump, groups in ((a, groups_a), (b, groups_b)):
        dump.entries = [entry for group in groups.values() for entry in group.values()]


def join_unpaired_ranks(a: Dump, b: Dump) -> None:
    """Join the ranks of tensors that only one side names, so that a mapping can find their channels.

    Ranks that hold the same values are replicas, of which the first is kept.
    """
    for dump, other in ((a, b), (b, a)):
        shared = {entry.key.name for entry in other.entries}
        entries: list[Entry] = []
        sharded: dict[str, bool] = {}
        for key, group in _groups(dump).items():
            first, last = (list(group.values())[at] for at in (0, -1))
            if key.name in shared or not _joined_shape(_shapes(group) or [()], -1):
                entries += group.values()
                continue
            if key.name not in sharded:
                sharded[key.name] = first.is_float and not np.array_equal(first.raw(), last.raw())
            entries.append(_combined(key, group, -1) if sharded[key.name] else replace(first, key=key))
        dump.entries = entries


def _groups(dump: Dump) -> dict[Key, Group]:
    groups: dict[Key, Group] = defaultdict(dict)
    for entry in sorted(dump.entries, key=lambda entry: entry.key.rank or 0):
        groups[entry.key._replace(rank=None)][entry.key.rank] = entry
    return dict(groups)


def _usual_ranks(groups: dict[Key, Group]) -> dict[tuple[int | None, str], int]:
    """How many ranks dump a name, in any step and (for a tensor of a layer) in any layer."""
    most: dict[tuple[bool, str], int] = defaultdict(int)
    for key, group in groups.items():
        most[key.layer is None, key.name] = max(most[key.layer is None, key.name], len(group))
    return {(key.layer, key.name): most[key.layer is None, key.name] for key in groups}


def _split_differently(a: Group, b: Group) -> bool:
    return not a.keys() & b.keys() or (len(a) != len(b) and _joining_axis(a, b) is not None)


def _gathered(key: Key, sides: list[Group], given: int | str | None, resharded: bool) -> list[Group]:
    hows = [_declared(group) if given is None else given for group in sides]
    uneven = sides[0].keys() != sides[1].keys()
    if uneven and not resharded and hows == [None, None]:
        return sides
    if hows == [None, None] and uneven:
        axis = _joining_axis(*sides)
        hows = ["replica" if axis is None else axis] * 2
    hows = [hows[1 - side] if how is None else how for side, how in enumerate(hows)]
    sides = [
        {None: _combined(key, group, how)} if len(group) > 1 and how not in (None, "replica") else group
        for group, how in zip(sides, hows, strict=True)
    ]
    if hows == [None, None] or (uneven and not resharded and "replica" in hows):
        return sides
    return _as_replicas(key, *sides)


def _as_replicas(key: Key, a: Group, b: Group) -> list[Group]:
    """Pair each rank of a replicated tensor with the other side's first rank.

    Two runs whose replicas diverge in the same way then still fail.
    """
    first_a, first_b = next(iter(a.values())), next(iter(b.values()))
    if len(a) == len(b) == 1:
        key = key._replace(rank=first_a.key.rank) if first_a.key.rank == first_b.key.rank else key
        return [{None: replace(first_a, key=key)}, {None: replace(first_b, key=key)}]
    meetings = [(rank, first_a, entry) for rank, entry in b.items() if len(b) > 1]
    meetings += [(rank, entry, first_b) for rank, entry in a.items() if entry is not first_a or len(b) == 1]
    result: list[Group] = [{}, {}]
    for at, (rank, *entries) in enumerate(meetings):
        again = any(rank == earlier[0] for earlier in meetings[:at])
        own = key._replace(rank=rank, name=f"{key.name} (A's replica)" if again else key.name)
        for group, entry in zip(result, entries, strict=True):
            group[at] = replace(
                entry, key=own, remark="ranks checked as replicas (--shard sums or joins them)"
            )
    return result


def _declared(group: Group) -> int | str | None:
    """Return the sharding that SGLang's `dims` declares: an axis from the end, "sum", "replica" or None.

    "t h[tp] d" is sharded on its second axis, and "t h[tp:partial]" is a term of a sum.
    """
    entry = next(iter(group.values()))
    if not entry.dims or not isinstance(entry.value, Lazy):
        return None
    spec, _, comment = entry.dims.partition("#")
    axes = _AXIS.findall(spec)
    if len(axes) != len(entry.value.shape):
        axes = [axis for axis in axes if axis[0] != "1"]
    marks = [(at, mark.strip()) for at, (_, text) in enumerate(axes) for mark in text.split(",") if text]
    if marks and all(mark.endswith(":partial") for _, mark in marks):
        return "sum"
    if len(marks) == 1 and _TENSOR_PARALLEL.fullmatch(marks[0][1]) and len(axes) == len(entry.value.shape):
        return marks[0][0] - len(axes)
    return "replica" if not marks and "tp:replicated" in comment else None


def _shapes(group: Group) -> list[Shape]:
    return [entry.value.shape for entry in group.values() if isinstance(entry.value, Lazy)]


def _joined_shape(shapes: list[Shape], axis: int) -> Shape | None:
    if not all(-len(shape) <= axis < len(shape) for shape in shapes):
        return None
    at = axis % len(shapes[0])
    if len({(shape[:at], shape[at + 1 :], len(shape)) for shape in shapes}) > 1:
        return None
    return (*shapes[0][:at], sum(shape[at] for shape in shapes), *shapes[0][at + 1 :])


def _joining_axis(a: Group, b: Group) -> int | None:
    """Return the axis, counted from the end, along which joining the shards gives A and B the same shape."""
    shapes_a, shapes_b = _shapes(a), _shapes(b)
    if not shapes_a or not shapes_b or common_shape(shapes_a[0], shapes_b[0]) is not None:
        return None
    for axis in range(-1, -1 - min(len(shapes_a[0]), len(shapes_b[0])), -1):
        x, y = _joined_shape(shapes_a, axis), _joined_shape(shapes_b, axis)
        if x and y and with_axes(x, len(y)) == with_axes(y, len(x)):
            return axis
    # The tokens may be cut differently. Then only the channels, or the heads and their channels, must fit.
    for axis in (-1, -2) if min(len(shapes_a[0]), len(shapes_b[0])) > 2 else (-1,):
        x, y = _joined_shape(shapes_a, axis), _joined_shape(shapes_b, axis)
        if (
            x
            and y
            and min(len(x), len(y)) > 1
            and x[axis:] == y[axis:]
            and shapes_a[0][axis] != shapes_b[0][axis]
        ):
            return axis
    return None


def _combined(key: Key, group: Group, how: int | str | None) -> Entry:
    first = next(iter(group.values()))
    parts = [entry.value for entry in group.values() if isinstance(entry.value, Lazy)]
    if len(parts) < len(group):
        return replace(first, key=key, value=" ".join(sorted({str(entry.value) for entry in group.values()})))
    if len({part.dtype for part in parts}) > 1:
        raise ValueError("their element types differ")
    if isinstance(how, int):
        value, remark = (
            _joined(parts, how),
            f"{len(parts)} ranks joined along axis {how % len(parts[0].shape)}",
        )
    else:
        value, remark = _summed(parts), f"{len(parts)} ranks summed"
    terms = None if isinstance(how, int) else parts[0].dtype
    sites = tuple(site for entry in group.values() for site in entry.sites)
    return replace(first, key=key, value=value, remark=remark, terms=terms, sites=sites)


def _joined(parts: list[Lazy], axis: int) -> Lazy:
    shape = _joined_shape([part.shape for part in parts], axis)
    if shape is None:
        raise ValueError(f"{[list(part.shape) for part in parts]} do not join along axis {axis}")

    def read() -> np.ndarray:
        arrays = [part.read() for part in parts]
        return np.concatenate(arrays, axis, out=scratch(shape, arrays[0].dtype))

    return Lazy(shape, parts[0].dtype, read)


def _summed(parts: list[Lazy]) -> Lazy:
    shape, dtype = parts[0].shape, parts[0].dtype
    if any(part.shape != shape for part in parts):
        raise ValueError(f"{[list(part.shape) for part in parts]} cannot be summed")
    total_type = np.result_type(np.float32 if dtype in FLOATS else np.int64, storage_of(dtype))

    def read() -> np.ndarray:
        total = scratch((math.prod(shape),), total_type)
        for part in parts:
            for at, piece in enumerate(part.load().pieces()):
                total[at * PIECE : (at + 1) * PIECE] += piece
        return total.reshape(shape)

    return Lazy(shape, total_type.name, read)
