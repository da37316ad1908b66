"""Runs one batch with XQA, a decode kernel of flashinfer. Stand-alone scripts contain this file."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from checksame.problem import Batch

_WORKSPACE_BYTES = 128 << 20  # its first 8 MiB are semaphores, which must start as zeros


class XqaCall:
    def __init__(self, device: torch.device) -> None:
        from flashinfer.decode import xqa_batch_decode_with_kv_cache

        self.decode = xqa_batch_decode_with_kv_cache
        self.workspace = torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)

    def run(self, batch: Batch, out: Tensor) -> Tensor:
        """Return the output; there is no LSE. `out` must be contiguous."""
        queries = batch.max_qo_len  # of every request
        self.decode(
            batch.q.contiguous(),  # it takes no strides of q
            (batch.k_cache, batch.v_cache),
            self.workspace,
            batch.block_table,
            batch.kv_lens,
            batch.max_kv_len,
            bmm1_scale=float(batch.sm_scale * batch.k_scale),
            bmm2_scale=float(batch.v_scale),
            window_left=batch.window_left,
            out=out.unflatten(0, (-1, queries)) if queries > 1 else out,
            sinks=batch.sinks,
            kv_layout=batch.layout,
            q_len_per_req=queries,
            mask=_draft_mask(batch, queries) if queries > 1 else None,
        )
        return out


def _draft_mask(batch: Batch, queries: int) -> Tensor:
    """Return the draft tokens that each query sees: uint16 [requests, queries, 2], low bit first."""
    seen = torch.stack([batch.mask(i)[:, -queries:] for i in range(len(batch.kv_lens))])
    words = (seen.long() << torch.arange(queries, device=seen.device)).sum(-1, keepdim=True)
    return words.int().view(torch.uint16)
