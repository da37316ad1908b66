"""Plans and runs one batch with FlashMLA's dense decode. Stand-alone scripts contain this file."""

from __future__ import annotations

import inspect
from importlib import import_module
from typing import TYPE_CHECKING

from torch import Tensor

if TYPE_CHECKING:
    from checksame.problem import Batch

MODULES = {"flash_mla": "flash_mla", "vllm": "vllm.third_party.flashmla.flash_mla_interface"}  # by package


class FlashMlaCall:
    def __init__(self, package: str) -> None:
        self.module = import_module(MODULES[package])
        self.takes_out = "out" in inspect.signature(self.module.flash_mla_with_kvcache).parameters

    def plan(self, batch: Batch) -> None:
        # Newer releases ignore these arguments, and fill the schedule during the first run.
        self.schedule = self.module.get_mla_metadata(batch.kv_lens, batch.max_qo_len * batch.q_heads, 1)

    def run(self, batch: Batch, out: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output, and the LSE in base e. `out` must be contiguous."""
        q = batch.q.unflatten(0, (-1, batch.max_qo_len))  # [requests, queries, heads, dim]
        packed = out.view(len(q), 1, -1, batch.v_dim)  # the kernel's own shape: rows by KV head
        result, lse = self.module.flash_mla_with_kvcache(
            *(q, batch.k_cache, batch.block_table, batch.kv_lens, batch.v_dim),
            *self.schedule,
            softmax_scale=batch.sm_scale,
            causal=batch.causal,
            **({"out": packed} if self.takes_out else {}),
        )
        return result.reshape(batch.out_shape), lse.transpose(1, 2).flatten(0, 1)
