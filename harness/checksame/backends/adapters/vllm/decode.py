"""Runs one batch with vLLM's split-KV `decode_attention_fwd`. Stand-alone scripts contain this file."""

from __future__ import annotations

from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from checksame.problem import Batch

_SPLITS = 4


@cache
def scalar(value: float, device: torch.device) -> Tensor:
    return torch.tensor(value, dtype=torch.float32, device=device)


class DecodeCall:
    MODULE = "vllm.v1.attention.ops.triton_decode_attention"

    def __init__(self) -> None:
        self.function = import_module(self.MODULE).decode_attention_fwd

    def run(self, batch: Batch, out: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output, and the LSE in base e."""
        k, v = (x.transpose(1, 2) if batch.layout == "HND" else x for x in (batch.k_cache, batch.v_cache))
        splits, rows = batch.case.splits or _SPLITS, batch.q.shape[:2]
        lse = torch.empty(rows, device=batch.device)
        partials = torch.empty(*rows, splits, batch.v_dim + 1, device=batch.device)  # an output and its LSE
        self.function(
            *(batch.q, k, v, out, lse, batch.block_table, batch.kv_lens, partials, splits, batch.sm_scale),
            page_size=batch.page_size,
            logit_cap=float(batch.logits_soft_cap),
            k_scale=scalar(batch.k_scale, batch.device),
            v_scale=scalar(batch.v_scale, batch.device),
            is_mla=batch.case.kind == "mla",
            **({"sliding_window": batch.window_left + 1} if batch.window_left >= 0 else {}),
        )
        return out, lse
