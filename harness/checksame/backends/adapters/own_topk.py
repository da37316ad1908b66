"""Our top-k MLA kernels and the appends of their packed caches. `OwnKernels` hands them their cases."""

from typing import Any

import torch
from torch import Tensor

import checksame_kernels as ck
from checksame.backends.adapters.graphs import Graph, Replay, with_static_queries
from checksame.backends.protocol import Capacity, Unsupported
from checksame.problem import Batch, Case
from checksame.problem.case import MLA_LATENT_DIM

PACKED_FORMATS = ("fp8_ds_mla", "fp8_v4")
_DENSE_ONLY = frozenset(("fp8_cache", "fp8_query", "soft_cap"))
_ROPE_DIM = 64


def topk_refusal(case: Case) -> str | None:
    """Return why a case with lists or a packed cache is not served, or None."""
    if not case.top_k:
        return f"reads {case.cache_format} only through top-k lists" if case.cache_format else None
    if dense_only := sorted(case.features & _DENSE_ONLY):
        return f"has no top-k with {', '.join(dense_only)}"
    if case.cache_format and case.dtype != "bf16":
        return f"takes only bf16 queries on {case.cache_format}"
    if case.v_dim != MLA_LATENT_DIM or case.pools != 1:
        return "has top-k only on whole tokens of 576 or 512 channels in one pool"
    return None


class OwnTopk:
    def __init__(self, device: torch.device) -> None:
        self._attention = ck.TopkMlaAttention(device)

    def plan(self, batch: Batch, **choices: Any) -> None:
        case = batch.case
        self._attention.plan(
            heads=batch.q_heads,
            top_k=case.top_k,
            extra_top_k=case.extra_top_k,
            dim=batch.qk_dim,
            cache_format=case.cache_format or None,
            dtype=batch.dtype,
            sm_scale=batch.sm_scale,
            **choices,
        )

    def run(self, batch: Batch, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
        try:
            return self._attention.run(
                batch.q,
                batch.k_cache,
                batch.topk_slots,
                batch.topk_lens if batch.case.topk_lens else None,
                extra_cache=batch.extra_cache,
                extra_indices=batch.extra_topk_slots,
                extra_lens=batch.extra_topk_lens if batch.case.extra_lens else None,
                sinks=batch.sinks,
                out=out,
            )
        except ck.CapacityError as error:  # forced splits, on more rows than the workspace holds
            raise Unsupported(str(error)) from error

    def capture(self, batch: Batch, capacity: Capacity) -> Replay:
        """Capture a CUDA graph, and return its replay function.

        A replay needs no plan, only new top-k lists. The padding rows of q get empty lists.
        """
        if batch.extra_cache is not None:
            raise Unsupported("a later batch brings another second pool, which a graph cannot follow")
        static = with_static_queries(batch, capacity.tokens)
        static.topk_slots = batch.topk_slots.new_empty((capacity.tokens, batch.case.top_k))
        static.topk_lens = batch.topk_lens.new_zeros(capacity.tokens)

        def refill(later: Batch) -> None:
            rows = later.case.total_queries
            static.topk_slots.fill_(-1)[:rows] = later.topk_slots
            static.topk_lens[:rows] = later.topk_lens

        refill(batch)
        return Graph(static, refill, self.run)


def append_packed(batch: Batch, table: ck.PageTable) -> None:
    slots = ck.slot_mapping(table, len(batch.k_cache)).to(batch.device)
    ckv, k_pe = batch.k_new[:, 0].tensor_split([-_ROPE_DIM], dim=-1)
    ck.append_mla_packed(ckv, k_pe, slots, batch.k_cache, batch.case.cache_format)
