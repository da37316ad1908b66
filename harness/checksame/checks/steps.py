"""A server's sequence of calls on one pool: each is as right as a fresh call, a graph's replay too."""

from collections.abc import Callable, Iterator

import numpy as np

from checksame.backends import Capacity, Unsupported
from checksame.backends.kernel import Backend, KernelError, Output
from checksame.basics.tensors import bits, differ
from checksame.checks.append import append_packed, is_packed
from checksame.checks.trial import Problem, Trial
from checksame.problem import Batch, Case
from checksame.problem.cache import Cache
from checksame.problem.packed_pools import new_cache
from checksame.problem.server import ServedStep, serve


class WrongCache(KernelError):
    """After the backend's append, the KV pool differs from what it should hold."""


def trials(case: Case, backend: Backend, skipped: dict[str, str] | None = None) -> Iterator[Trial]:
    """Yield a trial for each step. The harness does what the backend cannot, and notes it in `skipped`."""
    calls = list(serve(case))
    server = _Server(backend, calls, {} if skipped is None else skipped)
    return (server.step(call) for call in calls)


class _Server:
    def __init__(self, backend: Backend, calls: list[ServedStep], skipped: dict[str, str]) -> None:
        self._backend, self._skipped = backend, skipped
        self._capacity = Capacity(
            requests=max(len(call.case.requests) for call in calls),
            tokens=max(call.case.total_queries + call.case.q_padding for call in calls),
            pages=max(len(call.host.kv_indices) for call in calls),
        )
        self._first: Batch | None = None
        self._model: Cache | None = None
        self._replay: Callable[[Batch], Output] | None = None

    def step(self, call: ServedStep) -> Trial:
        problem = Problem(call.case, self._backend.device)
        if self._first is None:
            cache, self._model = (
                new_cache(call.case, call.host.pool_pages, problem.device) for _ in range(2)
            )
        else:
            cache = self._first.cache
        batch = Batch(call.case, tokens=problem.tokens, host=call.host, cache=cache)
        self._first = self._first or batch
        batch.sinks = self._first.sinks
        self._store(batch, call.arriving)
        if call.graph and self._graph(batch):
            return Trial(problem, self._backend, batch, self._replay)
        return Trial(problem, self._backend, batch)

    def _store(self, batch: Batch, arriving: np.ndarray) -> None:
        assert self._model
        new = batch.host.new_keys()
        batch.store(arriving)
        batch.store(np.concatenate([arriving, new[new >= 0]]), self._model)
        try:
            if new.min() < 0:
                raise Unsupported("a request has more queries than keys")
            if not is_packed(batch):
                self._backend.append(batch)
            elif fault := append_packed(batch, self._backend):
                raise WrongCache(fault)
        except Unsupported as error:
            self._skipped["append"] = str(error)
            batch.store(new[new >= 0])
            return
        first = batch.case.first_page
        pools = [(a[first:], b[first:]) for a, b in zip(batch.cache.memory, self._model.memory, strict=True)]
        for (got, want), wrong in zip(pools, differ(pools), strict=True):
            if wrong:
                page = first + int((bits(got) != bits(want)).any(1).nonzero()[0])
                raise WrongCache(f"after the append, page {page} does not hold what the steps have stored")

    def _graph(self, batch: Batch) -> bool:
        if self._replay is None and "graph" not in self._skipped:
            try:
                self._replay = self._backend.capture(batch, self._capacity)
            except Unsupported as error:
                self._skipped["graph"] = str(error)
        return self._replay is not None
