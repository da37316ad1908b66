"""Our CUDA kernels, through the public API of checksame_kernels."""

import copy
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

import checksame_kernels as ck
from checksame.backends.adapters.common import ANY_LENGTHS, on_host, require_gpu, step_rope_of, version_of
from checksame.backends.adapters.graphs import Graph, Replay, with_static_queries
from checksame.backends.protocol import Capacity, Contract, Unavailable, Unsupported
from checksame.problem import Batch
from checksame.serving import PerDevice

_SM80_ONLY = ("window_right", "chunked", "spans", "tree", "custom_mask", "alibi")
_MASK_ARGUMENTS = (
    *("window_right", "chunk_size", "spans", "clamp_spans"),
    *("tree_parents", "custom_mask", "alibi_slopes"),
)


class OwnKernels:
    def __init__(self, device: torch.device, kernel: str = "auto", batch_invariant: bool = False) -> None:
        if kernel == "sm90" and device.type == "cuda":
            require_gpu(device, hopper=True)
        if reason := ck.unavailable_reason(device):
            raise Unavailable(reason)
        self.contract = self.declare(kernel, batch_invariant, emulated=device.type == "cpu")
        self.version = version_of("checksame")
        self._choices: dict[str, Any] = {"kernel": kernel, "batch_invariant": batch_invariant}
        self._paged, self._mla = ck.PagedAttention(device), ck.MlaAttention(device)

    @staticmethod
    def declare(kernel: str = "auto", batch_invariant: bool = False, emulated: bool = False) -> Contract:
        return Contract(
            head_dims=tuple(dims for dims in ck.HEAD_DIMS if kernel != "sm90" or dims[1] <= 256),
            **ANY_LENGTHS,
            mla=True,
            window=True,
            soft_cap=True,
            sinks=True,
            rope=True,
            fp8_cache=True,
            fp8_out=True,
            hnd=True,
            pointers=True,
            freed_pages=True,
            same_bits=("rerun", "pages", "twins", "batch")
            if batch_invariant
            else ("rerun", "pages", "twins"),
            emulated=emulated,
            **dict.fromkeys(_SM80_ONLY, kernel != "sm90"),
        )

    def plan(self, batch: Batch) -> None:
        shared = {"dtype": batch.dtype, "causal": batch.causal, "sm_scale": batch.sm_scale, **self._choices}
        shared["splits"] = None if self._choices["batch_invariant"] else batch.case.splits or None
        if batch.case.kind == "mla":
            self._mla.plan(page_table(batch), heads=batch.q_heads, **shared)
            return
        self._paged.plan(
            page_table(batch),
            q_heads=batch.q_heads,
            kv_heads=batch.kv_heads,
            qk_dim=batch.qk_dim,
            v_dim=batch.v_dim,
            kv_dtype=batch.kv_dtype,
            out_dtype=batch.out_dtype,
            window_left=batch.window_left,
            logits_soft_cap=batch.logits_soft_cap,
            **{name: getattr(batch, name) for name in _MASK_ARGUMENTS},
            rope=ck.Rope(**asdict(batch.rope)) if batch.rope else None,
            **shared,
        )

    def run(self, batch: Batch, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
        if batch.case.kind == "mla":
            return self._mla.run(batch.q_nope, batch.q_pe, batch.ckv, batch.k_pe, out=out)
        return self._paged.run(
            batch.q, sinks=batch.sinks, out_scale=batch.out_scale, out=out, **_cache(batch)
        )

    def capture(self, batch: Batch, capacity: Capacity) -> Replay:
        """The page capacity grows with the batches, as far as the captured buffers allow."""
        wrapper_class = ck.MlaAttention if batch.case.kind == "mla" else ck.PagedAttention
        wrappers: PerDevice[Any] = PerDevice(
            lambda device: wrapper_class(device, ck.Capacity(**asdict(capacity)))
        )
        static = copy.copy(self)
        static._paged = static._mla = wrappers[batch.device]

        def plan(later: Batch) -> None:
            wrappers.grow(len(later.kv_indices))
            try:
                static.plan(later)
            except ck.CapacityError as error:
                if len(later.kv_indices) > capacity.pages:
                    raise Unsupported(str(error)) from error
                raise

        plan(batch)
        return Graph(with_static_queries(batch, capacity.tokens), plan, static.run)

    def step_rope(self, batch: Batch) -> None:
        ck.apply_rope(batch.q, batch.k_new, batch.positions, ck.Rope(**asdict(step_rope_of(batch))))

    def merge_parts(self, batch: Batch, outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
        return ck.merge(outs, lses)

    def append(self, batch: Batch) -> None:
        if batch.case.kind == "mla":
            ck.append_mla(batch.ckv_new, batch.k_pe_new, page_table(batch), batch.ckv, batch.k_pe)
        else:
            ck.append_kv(batch.k_new, batch.v_new, page_table(batch), **_cache(batch))


def page_table(batch: Batch) -> ck.PageTable:
    host = batch.host
    qo_indptr, kv_indptr, kv_indices, last_page_len = on_host(
        host.qo_indptr, host.kv_indptr, host.kv_indices, host.kv_last_page_len
    )
    table = ck.PageTable(qo_indptr, kv_indptr, kv_indices, last_page_len, batch.page_size)
    return table.to_pointers(batch.pages) if batch.case.pointers else table


def _cache(batch: Batch) -> dict[str, Any]:
    shared = {"layout": batch.layout, "k_scale": batch.k_scale, "v_scale": batch.v_scale}
    if batch.case.pointers:
        return {"k_cache": ck.PointerPages(batch.pages[0], batch.layer), **shared}
    if batch.case.pools == 1:
        return {"k_cache": batch.kv_cache, **shared}
    return {"k_cache": batch.k_cache, "v_cache": batch.v_cache, **shared}
