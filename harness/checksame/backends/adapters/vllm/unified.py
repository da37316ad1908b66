"""Runs one batch with vLLM's `unified_attention`. Stand-alone scripts contain this file."""

from __future__ import annotations

import math
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor

if TYPE_CHECKING:
    from checksame.problem import Batch

_SEGMENTS, _FULL_GRID = 16, 128  # the server's: it splits the keys in 16 where a launch has fewer programs


@cache
def scalar(value: float, device: torch.device) -> Tensor:
    return torch.tensor(value, dtype=torch.float32, device=device)


def scales_by_slot(batch: Batch) -> list[Tensor]:
    """Return the scales of K and of V as views [pages, page_size, kv_heads], whatever the layout."""
    scales = (cast(Tensor, batch.k_scales), cast(Tensor, batch.v_scales))
    return [x.transpose(1, 2) if batch.layout == "HND" else x for x in scales]


class UnifiedCall:
    MODULE = "vllm.v1.attention.ops.triton_unified_attention"

    def __init__(self, split: bool) -> None:
        self.module, self.split = import_module(self.MODULE), split
        self.function = self.module.unified_attention

    def run(self, batch: Batch, out: Tensor) -> tuple[Tensor, None]:
        """Return the output. It gives no LSE."""
        k, v = (x.transpose(1, 2) if batch.layout == "HND" else x for x in (batch.k_cache, batch.v_cache))
        arguments = {
            "q": batch.q,
            "k": k,  # [pages, page_size, kv_heads, dim]
            "v": v,
            "out": out,
            "cu_seqlens_q": batch.qo_indptr,
            "max_seqlen_q": batch.max_qo_len,
            "seqused_k": batch.kv_lens,
            "max_seqlen_k": batch.max_kv_len,
            "block_table": batch.block_table,
            "softmax_scale": batch.sm_scale,
            "softcap": float(batch.logits_soft_cap),
            "sinks": batch.sinks,
            "alibi_slopes": batch.alibi_slopes,
            **self._masks(batch),
            **self._formats(batch),
            **(self._split_buffers(batch) if self.split else {}),
        }
        if batch.tree_parents is None:
            self.function(**arguments)
        else:
            self._run_trees(batch, arguments)
        return out, None

    def _masks(self, batch: Batch) -> dict[str, Any]:
        left = batch.window_left
        masks = {"causal": batch.causal, "window_size": (left, min(left, 0) if batch.causal else left)}
        if batch.chunk_size:  # the window's width then is the chunk's
            masks.update(window_size=(batch.chunk_size - 1, 0), chunk_lookback=0)
        if batch.spans is not None:
            masks.update(mm_prefix_range=batch.spans)
        if batch.clamp_spans:
            masks.update(mm_prefix_clamp_sliding_window=True)
        return masks

    def _formats(self, batch: Batch) -> dict[str, Any]:
        formats: dict[str, Any] = {
            "q_descale": scalar(batch.q_scale, batch.device) if batch.case.fp8_query else None,
            "k_descale": scalar(batch.k_scale, batch.device),
            "v_descale": scalar(batch.v_scale, batch.device),
        }
        if batch.case.fp8_cache:
            formats["kv_quant_mode"] = self.module.KVQuantMode.FP8_PER_TENSOR
        if batch.case.cache_format:  # a scale for each token and head
            formats["kv_quant_mode"] = self.module.KVQuantMode[batch.case.cache_format.upper()]
            formats["k_scale_cache"], formats["v_scale_cache"] = scales_by_slot(batch)
        if batch.case.fp8_out:  # vLLM divides by it
            formats["output_scale"] = scalar(1 / batch.out_scale, batch.device)
        return formats

    def _split_buffers(self, batch: Batch) -> dict[str, Any]:
        """Return the buffers with which the launcher splits the keys of small decode and draft batches."""
        if batch.case.splits == 1 or batch.max_qo_len > 8:
            return {}
        segments = 1 << (batch.case.splits - 1).bit_length() if batch.case.splits else _SEGMENTS
        shape, padded_dim = (*batch.q.shape[:2], segments), 1 << (batch.qk_dim - 1).bit_length()
        return {
            "seq_threshold_3D": 2**30 if batch.case.splits else _FULL_GRID // batch.kv_heads,
            "num_par_softmax_segments": segments,
            "softmax_segm_output": torch.empty(*shape, padded_dim, device=batch.device),
            "softmax_segm_max": torch.empty(shape, device=batch.device),
            "softmax_segm_expsum": torch.empty(shape, device=batch.device),
        }

    def _run_trees(self, batch: Batch, arguments: dict[str, Any]) -> None:
        """Run each request alone: a tree is a bias among the queries, which a call's requests share."""
        starts = batch.host.qo_indptr.tolist()
        for i, queries in enumerate(batch.case.qo_lens):
            if not queries:
                continue
            side = queries // 16 * 16 + 32  # the kernel reads the rows of whole tiles
            bias = torch.zeros(side, side, device=batch.device)
            bias[:queries, :queries].masked_fill_(~batch.mask(i)[:, -queries:], -math.inf)
            own = {name: arguments[name][starts[i] : starts[i + 1]] for name in ("q", "out")}
            own |= {name: arguments[name][i : i + 1].clone() for name in ("seqused_k", "block_table")}
            own |= {"cu_seqlens_q": batch.qo_indptr[i : i + 2] - starts[i], "qq_bias": bias}
            self.function(**{**arguments, **own})
