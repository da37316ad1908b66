"""The ways in which kernels misread top-k lists, each as an edit of the lists."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from checksame.attention.key_lists import KeyList
from checksame.attention.places import Rows, Shape
from checksame.basics.tensors import offsets

Lists = tuple[KeyList, ...]
Misread = Callable[[Lists, Shape], Lists]


def misreadings(second_pool: bool) -> Iterator[tuple[str, str, Misread]]:
    """Yield each mistake's name, what such a kernel does, and the lists that it reads in effect."""
    if second_pool:
        yield "first-pool-only", "ignores the second pool", lambda lists, shape: lists[:1]
        yield (
            "first-lens-twice",
            "cuts the second pool's lists at the first's lengths",
            lambda lists, shape: (lists[0], replace(lists[1], lens=lists[0].lens)),
        )
    for name, summary, lens in (
        (
            "lens-ignored",
            "ignores the lists' lengths",
            lambda own: np.full_like(own.lens, own.entries.shape[1]),
        ),
        ("stops-at-hole", "stops at a list's first -1", lambda own: (own.valid >= 0).cumprod(1).sum(1)),
        ("valid-first", "takes the valid entries to come first", lambda own: (own.valid >= 0).sum(1)),
        ("last-entry-lost", "leaves out the last entry of each list", lambda own: own.lens - 1),
        ("one-entry-more", "reads one entry past each list's length", lambda own: own.lens + 1),
        *(
            (f"whole-tiles-of-{n}", f"reads only whole tiles of {n} entries", _whole_tiles(n))
            for n in (32, 64)
        ),
    ):
        yield name, summary, _each(lambda own, shape, lens=lens: replace(own, lens=lens(own)))  # type: ignore[misc]
    yield (
        "key-0-invalid",
        "takes an entry of 0 for invalid",
        _each(_without(lambda own, shape: own.entries == 0)),
    )
    yield (
        "causal-by-place",
        "masks an entry by its place in the list, as if that were its position",
        _each(_without(lambda own, shape: np.arange(own.entries.shape[1]) > _rows(shape).query[:, None])),
    )
    yield (
        "first-querys-list",
        "gives all queries of a request the first one's list",
        _each(_from_token(lambda shape: offsets(shape.qo_lens)[_rows(shape).request])),
    )
    yield (
        "list-by-request",
        "indexes the lists by request, not by query token",
        _each(_from_token(lambda shape: _rows(shape).request.clip(max=sum(shape.qo_lens) - 1))),
    )


def _rows(shape: Shape) -> Rows:
    return Rows.of(shape.qo_lens, shape.kv_lens)


def _each(edit: Callable[[KeyList, Shape], KeyList]) -> Misread:
    return lambda lists, shape: tuple(edit(own, shape) for own in lists)


def _whole_tiles(size: int) -> Callable[[KeyList], np.ndarray]:
    return lambda own: own.lens // size * size


def _without(lost: Callable[[KeyList, Shape], np.ndarray]) -> Callable[[KeyList, Shape], KeyList]:
    return lambda own, shape: replace(own, entries=np.where(lost(own, shape), -1, own.entries))


def _from_token(source: Callable[[Shape], np.ndarray]) -> Callable[[KeyList, Shape], KeyList]:
    def edit(own: KeyList, shape: Shape) -> KeyList:
        entries = own.entries[token := source(shape)]
        return KeyList(
            own.prefix, np.where(entries < _rows(shape).keys[:, None], entries, -1), own.lens[token]
        )

    return edit
