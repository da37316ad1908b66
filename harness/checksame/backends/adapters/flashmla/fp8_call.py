"""Plans and runs one batch with FlashMLA's dense fp8 decode. Stand-alone scripts contain this file."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from checksame.problem import Batch

MODULE = "vllm._flashmla_extension_C"  # only vllm's fork has this kernel


class DenseFp8Call:
    def __init__(self) -> None:
        import_module(MODULE)
        self.ops = torch.ops._flashmla_extension_C

    def plan(self, batch: Batch) -> None:
        rows = batch.max_qo_len * batch.q_heads
        self.schedule = self.ops.get_mla_decoding_metadata_dense_fp8(batch.kv_lens, rows, 1)

    def run(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the output, and the LSE in base e."""
        scales = (batch.q_scale, batch.k_scale)
        out, lse = self.ops.fwd_kvcache_mla_fp8(
            batch.q.unflatten(0, (-1, batch.max_qo_len)),  # [requests, queries, heads, dim]
            *(batch.k_cache, batch.v_dim, batch.kv_lens, batch.block_table, batch.sm_scale, batch.causal),
            *self.schedule,
            *(torch.full((1,), scale, dtype=torch.float32, device=batch.device) for scale in scales),
        )
        return out.reshape(batch.out_shape), lse.transpose(1, 2).flatten(0, 1)
