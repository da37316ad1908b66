"""Plans and runs one batch with `flash_attn_varlen_func`. Stand-alone scripts contain this file."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from checksame.problem import Batch

MODULES = {  # of each build, in order of preference
    "vllm-fa3": "vllm.vllm_flash_attn",
    "vllm-fa2": "vllm.vllm_flash_attn",
    "standalone": "vllm_flash_attn",
    "upstream": "flash_attn",
}
_MOST_SPLITS = 256


class FlashAttnCall:
    def __init__(self, build: str, paged: bool) -> None:
        self.module, self.build, self.paged = import_module(MODULES[build]), build, paged
        self.planned: dict[str, Any] = {}

    def plan(self, batch: Batch) -> None:
        right = -1 if batch.causal else batch.window_right
        self.planned = {
            "cu_seqlens_q": batch.qo_indptr,
            "max_seqlen_q": batch.max_qo_len,
            "max_seqlen_k": max(1, batch.max_kv_len),
            "causal": batch.causal,
            "window_size": (batch.window_left, 0 if batch.causal and batch.window_left >= 0 else right),
        }
        if self.build != "vllm-fa3":
            return
        self.planned["num_splits"] = min(batch.case.splits, _MOST_SPLITS)  # 0: chosen on the device
        if self.paged:
            self.planned["scheduler_metadata"] = self.module.get_scheduler_metadata(
                batch_size=len(batch.kv_lens),
                num_heads_q=batch.q_heads,
                num_heads_kv=batch.kv_heads,
                headdim=batch.qk_dim - batch.v_dim if batch.case.kind == "mla" else batch.qk_dim,
                headdim_v=batch.v_dim,
                cache_seqlens=batch.kv_lens,
                qkv_dtype=batch.q_dtype,
                page_size=batch.page_size,
                has_softcap=batch.logits_soft_cap > 0,
                **self.planned,
            )

    def run(self, batch: Batch, out: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """Return the output, and the LSE in base e. Upstream's build cannot write to `out`."""
        arguments = {**self.planned, **self._tensors(batch), "cu_seqlens_q": batch.qo_indptr}
        arguments.update(softmax_scale=batch.sm_scale, softcap=float(batch.logits_soft_cap))
        if self.build.startswith("vllm"):
            arguments.update(return_softmax_lse=True, fa_version=int(self.build[-1]))
        else:
            arguments.update(return_attn_probs=True)  # without dropout, this only adds the LSE
        if self.build != "upstream":
            arguments.update(out=out)
        result, lse, *_ = self.module.flash_attn_varlen_func(**arguments)
        if batch.alibi_slopes is not None and batch.causal:
            return result, None  # its causal bias is slope * key, which shifts each row's LSE
        return result, lse.T  # from [heads, queries]

    def _tensors(self, batch: Batch) -> dict[str, Tensor]:
        """Return the call's tensor arguments.

        For MLA, FA3 takes the RoPE channels as q and k, and the latent ones as q_v and v.
        """
        mla = batch.case.kind == "mla"
        tensors = {"q": batch.q_pe, "q_v": batch.q_nope} if mla else {"q": batch.q}
        if batch.sinks is not None:
            tensors["s_aux"] = batch.sinks.bfloat16()
        if batch.case.fp8_query:  # one scale for each request and KV head, expanded as in vLLM
            for name, scale in (("q", batch.q_scale), ("k", batch.k_scale), ("v", batch.v_scale)):
                one = torch.full((), scale, dtype=torch.float32, device=batch.device)
                tensors[f"{name}_descale"] = one.expand(len(batch.kv_lens), batch.kv_heads)
        if batch.alibi_slopes is not None:
            tensors["alibi_slopes"] = batch.alibi_slopes
        if not self.paged:
            k, v = batch.unpaged()
            k = k[..., batch.v_dim :] if mla else k
            return {**tensors, "k": k, "v": v, "cu_seqlens_k": batch.cu_seqlens_k}
        k, v = (batch.k_pe[:, :, None], batch.ckv[:, :, None]) if mla else (batch.k_cache, batch.v_cache)
        if batch.layout == "HND":
            k, v = k.transpose(1, 2), v.transpose(1, 2)
        if self.build.startswith("vllm"):
            tensors["seqused_k"] = batch.kv_lens
        else:
            tensors["cu_seqlens_k"] = batch.cu_seqlens_k
        return {**tensors, "k": k, "v": v, "block_table": batch.block_table}
