"""Runs one batch with vLLM's `chunked_prefill_paged_decode`. Stand-alone scripts contain this file."""

from __future__ import annotations

from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from checksame.problem import Batch


@cache
def scalar(value: float, device: torch.device) -> Tensor:
    return torch.tensor(value, dtype=torch.float32, device=device)


class ChunkedCall:
    MODULE = "vllm.v1.attention.ops.chunked_prefill_paged_decode"

    def __init__(self) -> None:
        self.function = import_module(self.MODULE).chunked_prefill_paged_decode

    def run(self, batch: Batch, out: Tensor) -> tuple[Tensor, None]:
        """Return the output. It gives no LSE."""
        k, v = (x.transpose(1, 2) if batch.layout == "HND" else x for x in (batch.k_cache, batch.v_cache))
        # The kernel takes the queries' own K and V apart from the cache, in the dtype of q.
        page = batch.block_table[batch.batch_indices, batch.positions // batch.page_size]
        k_new, v_new = (
            (x.view(torch.uint8)[page, batch.positions % batch.page_size].view(x.dtype).float() * scale)
            for x, scale in ((k, batch.k_scale), (v, batch.v_scale))
        )
        self.function(
            query=batch.q,
            key=k_new.to(batch.dtype),
            value=v_new.to(batch.dtype),
            output=out,
            kv_cache_dtype="fp8" if batch.case.fp8_cache else "auto",
            # K is [pages, kv_heads, dim / x, page_size, x], and V is [pages, kv_heads, dim, page_size].
            key_cache=k.unflatten(3, (-1, 16 // k.itemsize)).permute(0, 2, 3, 1, 4),
            value_cache=v.permute(0, 2, 3, 1),
            block_table=batch.block_table,
            query_start_loc=batch.qo_indptr,
            seq_lens=batch.kv_lens,
            max_seq_len=batch.max_kv_len,
            max_query_len=batch.max_qo_len,
            k_scale=scalar(batch.k_scale, batch.device),
            v_scale=scalar(batch.v_scale, batch.device),
            alibi_slopes=batch.alibi_slopes,
            sliding_window=batch.window_left + 1,
            sm_scale=batch.sm_scale,
            output_scale=scalar(1 / batch.out_scale, batch.device) if batch.case.fp8_out else None,
            sinks=batch.sinks,
            **({} if batch.causal else {"causal": False}),
        )
        return out, None
