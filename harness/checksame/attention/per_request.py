"""Helpers for features whose case key holds one value for each request."""

from collections.abc import Sequence
from typing import Any, TypeVar

from checksame.attention.places import Shape
from checksame.errors import require

_T = TypeVar("_T")


def for_each_request(value: tuple[Any, ...], depth: int, shape: Shape) -> tuple[Any, ...]:
    """Return one entry for each request. A value nested only `depth` deep is the entry of all of them."""
    inner: Any = value
    for _ in range(depth):
        inner = next((item for item in inner if item != ()), ()) if isinstance(inner, tuple) else None
    return value if value and isinstance(inner, tuple) else (value,) * len(shape.qo_lens)


def check_count(key: str, entries: Sequence[Any], shape: Shape) -> None:
    """Require one entry for each request, and equal entries for twins, whose results are compared."""
    requests = shape.requests
    require(
        len(entries) == len(requests), f"{key} lists {len(entries)} requests; the call has {len(requests)}"
    )
    first: dict[tuple[int, int, int], int] = {}
    for place, request in enumerate(requests):
        twin = first.setdefault(request, place)
        require(
            entries[twin] == entries[place], f"requests {twin} and {place} are twins, but differ in {key}"
        )


def carried_over(entries: Sequence[_T], old: Shape, new: Shape) -> list[tuple[_T, int, int]]:
    """For each request of `new`, return (entry, queries, keys) of the request of `old` that it came from.

    That is the same request, else one with its id, else one of its lengths, else the one at its place.
    """
    places: dict[Any, int] = {}
    for place, request in enumerate(old.requests):
        for likeness in (request, request[0], request[1:]):
            places.setdefault(likeness, place)
    renumbered = (old.qo_lens, old.kv_lens) == (new.qo_lens, new.kv_lens)
    sources = (
        at if renumbered else next((places[x] for x in (r, r[0], r[1:]) if x in places), at % len(entries))
        for at, r in enumerate(new.requests)
    )
    return [(entries[source], old.qo_lens[source], old.kv_lens[source]) for source in sources]


def with_entry(entries: tuple[_T, ...], place: int, entry: _T) -> tuple[_T, ...]:
    return (*entries[:place], entry, *entries[place + 1 :])
