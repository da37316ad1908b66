"""A plain model of a server's cache: who holds which pages, step by step."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from checksame.problem.case import Case, Request, Step
from checksame.problem.placement import Placement, place_at


@dataclass(frozen=True)
class ServedStep:
    """One step of a case, with the pages that the server has given its requests."""

    case: Case
    host: Placement
    graph: bool
    arriving: np.ndarray  # among all keys: context that no earlier step stored, as from another machine


@dataclass
class _Holding:
    """The pages and keys that the cache holds for one request."""

    prefix: tuple[int, int]  # its length and owner, which decide the values
    keys: int = 0
    pages: list[int] = field(default_factory=list)


class _Pages:
    """A page allocator. The page freed last is the next one taken, with its stale keys still in it."""

    def __init__(self, page_size: int) -> None:
        self.total = 0
        self._size = page_size
        self._free: list[int] = []
        self._holders: Counter[int] = Counter()
        self._held: dict[tuple[int, int], _Holding] = {}  # by id, and by which of its twins

    def serve(self, step: Step) -> tuple[list[int], list[int]]:
        """Free and allocate pages for one step. Return its flat page list, and the keys to write beforehand.

        Those are context keys that no earlier step stored, as indices among all the keys of the batch.
        """
        for name in [name for name in self._held if name[0] in step.free]:
            self._release(name)
        table: list[int] = []
        arriving: list[int] = []
        twins: Counter[int] = Counter()
        start = 0
        for request in step.requests:
            holding = self._holding((request.id, twins[request.id]), request)
            twins[request.id] += 1
            arriving += range(start + holding.keys, start + request.keys - request.queries)
            self._resize(holding, request.keys)
            table += holding.pages
            start += request.keys
        return table, arriving

    def _holding(self, name: tuple[int, int], request: Request) -> _Holding:
        prefix = (request.prefix, request.prefix_id)
        if name in self._held and self._held[name].prefix != prefix:
            self._release(name)
        if name not in self._held:
            self._held[name] = self._fork(request)
        return self._held[name]

    def _fork(self, request: Request) -> _Holding:
        """Let a new request share the whole pages of its prefix that the cache already holds."""
        holding, owner = _Holding((request.prefix, request.prefix_id)), self._held.get((request.prefix_id, 0))
        if owner and not owner.prefix[0]:
            whole = max(0, min(request.prefix, request.keys - request.queries, owner.keys)) // self._size
            holding.keys, holding.pages = whole * self._size, owner.pages[:whole]
            self._holders.update(holding.pages)
        return holding

    def _resize(self, holding: _Holding, keys: int) -> None:
        holding.keys, needed = keys, -(-keys // self._size)
        while len(holding.pages) > needed:
            page = holding.pages.pop()
            self._holders[page] -= 1
            if not self._holders[page]:
                self._free.append(page)
        while len(holding.pages) < needed:
            if not self._free:
                self._free.append(self.total)
                self.total += 1
            holding.pages.append(self._free.pop())
            self._holders[holding.pages[-1]] += 1

    def _release(self, name: tuple[int, int]) -> None:
        self._resize(self._held.pop(name), 0)


def serve(case: Case) -> Iterator[ServedStep]:
    """Assign pages to each of a case's steps.

    Any sequence of steps is valid. Context that no earlier step stored is written to the cache before the
    step, and cached tokens past a request's `keys` are dropped.
    """
    pages = _Pages(case.page_size)
    served = [pages.serve(step) for step in case.steps]
    for step, call, (table, arriving) in zip(case.steps, case.calls, served, strict=True):
        host = place_at(call, np.array(table, np.int64), pages.total)
        yield ServedStep(call, host, step.graph, np.array(arriving, np.int64))
