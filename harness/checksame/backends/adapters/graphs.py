"""Graph capture for the adapters: static buffers, padding, and the graph itself."""

import copy
import gc
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

import checksame_kernels as ck
from checksame.backends.protocol import Capacity, Unsupported
from checksame.basics.tensors import bits, offsets, upload
from checksame.problem import Batch

Replay = Callable[[Batch], tuple[Tensor, Tensor | None]]
_NO_CACHING = "PYTORCH_NO_CUDA_MEMORY_CACHING"  # as under compute-sanitizer
_TABLES = ("qo_indptr", "kv_indptr", "kv_indices", "kv_last_page_len", "kv_lens", "block_table")


class Graph:
    """Captures `run(static, out)`. Calling it with a batch plans that, copies its queries in and replays."""

    def __init__(
        self, static: Batch, plan: Callable[[Batch], None], run: Callable[[Batch, Tensor], Any]
    ) -> None:
        if static.device.type == "cuda" and os.environ.get(_NO_CACHING, "0") != "0":
            raise Unsupported(f"torch cannot allocate during a capture while {_NO_CACHING} is set")
        self._static, self._plan, self._run = static, plan, run  # a graph keeps only addresses
        out = torch.empty(
            (len(static.q), *static.out_shape[1:]), dtype=static.out_dtype, device=static.device
        )
        run(static, out)  # loads the kernel, which a capture must not
        self._graph, (self._out, self._lse) = _record(static.device, lambda: run(static, out))

    def __call__(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        rows = batch.case.total_queries
        self._plan(batch)
        self._static.q[:rows] = batch.q[:rows]  # the batch's own q may be padded too
        bits(self._out).fill_(-1)  # NaN in every dtype: the last replay's output must not pass for this one's
        lse = None if self._lse is None else self._lse.fill_(math.nan)[:rows]
        self._graph.replay()
        return self._out[:rows], lse


def _record(device: torch.device, launch: Callable[[], Any]) -> tuple[Any, Any]:
    if device.type == "cpu":
        with ck.EmulatedGraph() as emulated:
            return emulated, launch()
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize(device)
    with _no_collection(), torch.cuda.stream(torch.cuda.Stream(device)):
        graph.capture_begin()
        try:
            return graph, launch()
        finally:
            graph.capture_end()


@contextmanager
def _no_collection() -> Iterator[None]:
    """Pause the garbage collector: a destructor that calls CUDA would invalidate the capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def with_static_queries(batch: Batch, rows: int) -> Batch:
    static = copy.copy(batch)
    static.q = batch.q.new_zeros((rows, *batch.q.shape[1:]))
    static.q_nope, static.q_pe = static.q[..., : batch.v_dim], static.q[..., batch.v_dim :]
    return static


class Padding:
    """Pads batches to a fixed number of requests and query rows, for kernels whose graphs need that.

    Empty requests fill the batch, and a last one takes the spare rows. With `decode`, each padding request
    has one row instead. Their keys lie in the pool's unused page, and their output is dropped.
    """

    def __init__(self, capacity: Capacity, page_size: int, decode: bool = False) -> None:
        self._capacity, self._decode = capacity, decode
        self.requests = capacity.requests + (not decode)
        self.rows = self.requests if decode else max(capacity.tokens, self.requests)
        self.pages = capacity.pages + (self.requests if decode else -(-self.rows // page_size))

    def pad(self, batch: Batch) -> Batch:
        """Return a copy of the batch with the padded page table, on the host and on the device."""
        host, size, live = batch.host, batch.page_size, len(batch.case.requests)
        if live > self._capacity.requests or batch.case.total_queries > self._capacity.tokens:
            raise Unsupported(f"the graph was captured for at most {self._capacity}")
        extra = np.full(self.requests - live, int(self._decode))  # queries, and as many keys
        if not self._decode:
            extra[-1] = self.rows - batch.case.total_queries
        kv_lens = np.concatenate([host.kv_lens, extra])
        pages = -(-kv_lens // size)
        kv_indices = np.concatenate([host.kv_indices, np.full(pages[live:].sum(), host.pool_pages - 1)])
        block_table = np.full((self.requests, max(1, pages.max())), host.pool_pages - 1)
        block_table[:live, : pages[:live].max()] = host.block_table[:, : pages[:live].max()]
        padded = copy.copy(batch)
        padded.host = replace(
            host,
            qo_indptr=offsets([*batch.case.qo_lens, *extra]),
            kv_indptr=offsets(pages),
            kv_indices=kv_indices,
            kv_last_page_len=kv_lens - np.maximum(pages - 1, 0) * size,
            kv_lens=kv_lens,
            block_table=block_table,
        )
        tables = upload([getattr(padded.host, name) for name in _TABLES], np.int32, batch.device)
        vars(padded).update(zip(_TABLES, tables, strict=True))
        return padded

    def buffers(self, device: torch.device) -> dict[str, Tensor]:
        """Allocate a static buffer for each array of a padded page table."""
        n = self.requests
        shapes = ((n + 1,), (n + 1,), (self.pages,), (n,), (n,), (n, self.pages))
        zeros = (torch.zeros(shape, dtype=torch.int32, device=device) for shape in shapes)
        return dict(zip(_TABLES, zeros, strict=True))


def over_static_tables(batch: Batch, padding: Padding) -> tuple[Batch, Callable[[Batch], None]]:
    """Return a copy of the batch in static buffers, and a function that refills them from a later batch."""
    static = with_static_queries(batch, padding.rows)
    vars(static).update(padding.buffers(batch.device))
    static.max_qo_len, static.max_kv_len = padding.rows, padding.pages * batch.page_size

    def refill(later: Batch) -> None:
        padded = padding.pad(later)
        if len(padded.kv_indices) > padding.pages:
            raise Unsupported(f"the captured table holds {padding.pages} pages, not {len(padded.kv_indices)}")
        for name in _TABLES:
            source = getattr(padded, name)
            getattr(static, name)[..., : source.shape[-1]] = source

    refill(batch)
    return static, refill
