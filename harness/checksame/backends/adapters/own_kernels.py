"""Our CUDA kernels, through the public API of checksame_kernels."""

import copy
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

import checksame_kernels as ck
from checksame.backends.adapters.common import ANY_LENGTHS, on_host, require_gpu, step_rope_of, version_of
from checksame.backends.adapters.graphs import Graph, Replay, with_static_queries
from checksame.backends.adapters.own_topk import PACKED_FORMATS, OwnTopk, append_packed, topk_refusal
from checksame.backends.protocol import Capacity, Contract, Unavailable, Unsupported
from checksame.problem import Batch, Case
from checksame.reference import Precision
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
        self._topk = OwnTopk(device)

    @staticmethod
    def declare(kernel: str = "auto", batch_invariant: bool = False, emulated: bool = False) -> Contract:
        return Contract(
            head_dims=tuple(dims for dims in ck.HEAD_DIMS if kernel != "sm90" or dims[1] <= 256),
            **ANY_LENGTHS,
            idle_batches=True,
            mla=True,
            mla_dims=ck.MLA_DIMS[: 2 if kernel == "sm90" else None],
            mla_options=("sinks", "fp8_cache", "window", "soft_cap")[: 2 if kernel == "sm90" else None],
            top_k=True,
            extra_pool=True,
            repeated_keys=True,
            cache_formats=PACKED_FORMATS,
            declines=_hopper_refusal if kernel == "sm90" else _refusal,
            window=True,
            soft_cap=True,
            sinks=True,
            rope=True,
            fp8_cache=True,
            fp8_query=True,
            precision="fp32" if kernel == "sm80" else _precision,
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
        splits = None if self._choices["batch_invariant"] else batch.case.splits or None
        if batch.case.top_k:
            self._topk.plan(batch, splits=splits, **self._choices)
            return
        names = ("dtype", "q_dtype", "kv_dtype", "causal", "sm_scale", "window_left", "logits_soft_cap")
        shared: dict[str, Any] = {name: getattr(batch, name) for name in names}
        shared |= self._choices | {"splits": splits}
        if batch.case.kind == "mla":
            dims: dict[str, Any] = {"latent_dim": batch.v_dim, "rope_dim": batch.qk_dim - batch.v_dim}
            self._mla.plan(page_table(batch), heads=batch.q_heads, **dims, **shared)
            return
        self._paged.plan(
            page_table(batch),
            q_heads=batch.q_heads,
            kv_heads=batch.kv_heads,
            qk_dim=batch.qk_dim,
            v_dim=batch.v_dim,
            out_dtype=batch.out_dtype,
            **{name: getattr(batch, name) for name in _MASK_ARGUMENTS},
            rope=ck.Rope(**asdict(batch.rope)) if batch.rope else None,
            **shared,
        )

    def run(self, batch: Batch, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
        if batch.case.top_k:
            return self._topk.run(batch, out)
        shared = {"sinks": batch.sinks, "q_scale": batch.q_scale, "out": out}
        if batch.case.kind == "mla":
            operands = (batch.q_nope, batch.q_pe, batch.ckv, batch.k_pe)
            return self._mla.run(*operands, k_scale=batch.k_scale, **shared)
        return self._paged.run(batch.q, out_scale=batch.out_scale, **shared, **_cache(batch))

    def capture(self, batch: Batch, capacity: Capacity) -> Replay:
        """Capture a CUDA graph, and return its replay function.

        The page capacity grows with later batches, as far as the captured buffers allow.
        """
        if batch.case.top_k:
            captured = copy.copy(self)
            captured._topk = OwnTopk(batch.device)
            captured.plan(batch)
            return captured._topk.capture(batch, capacity)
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
        if batch.case.cache_format:
            append_packed(batch, page_table(batch))
        elif batch.case.kind == "mla":
            ck.append_mla(
                batch.ckv_new, batch.k_pe_new, page_table(batch), batch.ckv, batch.k_pe, batch.k_scale
            )
        else:
            ck.append_kv(batch.k_new, batch.v_new, page_table(batch), **_cache(batch))


def _precision(case: Case) -> Precision:
    """The Hopper kernels multiply in fp8 only under fp8 queries."""
    return "fp8" if case.fp8_query else "fp32"


def _refusal(case: Case) -> str | None:
    if case.fp8_query and not case.fp8_cache:
        return "takes fp8 queries only on an fp8 cache"
    return topk_refusal(case)


def _hopper_refusal(case: Case) -> str | None:
    if case.kind == "mla" and not case.top_k and case.qk_dim == case.v_dim:
        return "has dense MLA only with a RoPE part"
    if case.kind == "mla" and case.fp8_cache and not case.fp8_query:
        return "has MLA on an fp8 cache only with fp8 queries"
    return _refusal(case)


def page_table(batch: Batch) -> ck.PageTable:
    host = batch.host
    qo_indptr, kv_indptr, last_page_len = on_host(host.qo_indptr, host.kv_indptr, host.kv_last_page_len)
    pages = batch.cache.pointer_pages
    entries = pages.addresses(host.kv_indices) if pages else host.kv_indices.astype("int32", copy=False)
    return ck.PageTable(qo_indptr, kv_indptr, torch.from_numpy(entries), last_page_len, batch.page_size)


def _cache(batch: Batch) -> dict[str, Any]:
    shared = {"layout": batch.layout, "k_scale": batch.k_scale, "v_scale": batch.v_scale}
    if pages := batch.cache.pointer_pages:
        return {"k_cache": ck.PointerPages(pages.page(0), batch.layer), **shared}
    if batch.case.pools == 1:
        return {"k_cache": batch.kv_cache, **shared}
    return {"k_cache": batch.k_cache, "v_cache": batch.v_cache, **shared}
