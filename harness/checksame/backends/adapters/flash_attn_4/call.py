"""Plans and runs one batch with FlashAttention-4. Stand-alone scripts contain this file."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from checksame.problem import Batch

MODULE = "flash_attn.cute"


def compile_time_mods() -> tuple[Any, Any]:
    """Return a mask_mod that reads a flat mask, and a score_mod for ALiBi. Indices are vectors of one."""
    cutlass, cute = import_module("cutlass"), import_module("cutlass.cute")
    as_vector = import_module(f"{MODULE}.utils").scalar_to_ssa

    @cute.jit
    def read_mask(b: Any, h: Any, q_idx: Any, kv_idx: Any, seqlen_info: Any, aux_tensors: Any) -> Any:
        flat, starts = aux_tensors[0], aux_tensors[1]
        seen = flat[starts[b[0]] + q_idx[0] * seqlen_info.seqlen_k + kv_idx[0]]
        return as_vector(seen != 0, cutlass.Boolean)

    @cute.jit
    def alibi(score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any, seqlen_info: Any, aux_tensors: Any) -> Any:
        age = q_idx[0] + seqlen_info.seqlen_k - seqlen_info.seqlen_q - kv_idx[0]
        return score - aux_tensors[-1][h[0]] * cutlass.Float32(cutlass.max(age, -age))

    return read_mask, alibi


class FlashAttn4Call:
    def __init__(self, paged: bool, splits: bool) -> None:
        """Import the kernel. `splits` says whether the GPU's kernel can split the keys."""
        self.function, self.paged, self.splits = import_module(MODULE).flash_attn_varlen_func, paged, splits
        self.read_mask, self.alibi = compile_time_mods()

    def plan(self, batch: Batch) -> None:
        sides = (batch.window_left, batch.window_right)
        self.masks = {"causal": batch.causal, "window_size": tuple(x if x >= 0 else None for x in sides)}
        self.mask_tensors = []
        if batch.chunk_size or any(
            x is not None for x in (batch.spans, batch.tree_parents, batch.custom_mask)
        ):
            # A mask_mod replaces the causal mask and the window. A request without keys reads one entry.
            masks = [batch.mask(i).flatten() for i in range(len(batch.kv_lens))]
            flat = torch.cat([*masks, masks[0].new_zeros(1)]).to(torch.uint8)
            starts = torch.tensor([0, *map(len, masks)]).cumsum(0).to(batch.device)
            self.masks, self.mask_tensors = {"mask_mod": self.read_mask}, [flat, starts]

    def run(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the output, and the LSE in base e."""
        slopes = [] if batch.alibi_slopes is None else [batch.alibi_slopes]
        out, lse = self.function(
            **self._tensors(batch),
            **self.masks,
            cu_seqlens_q=batch.qo_indptr,
            max_seqlen_q=batch.max_qo_len,
            max_seqlen_k=max(1, batch.max_kv_len),
            softmax_scale=batch.sm_scale,
            softcap=float(batch.logits_soft_cap),
            learnable_sink=batch.sinks,
            score_mod=self.alibi if slopes else None,
            aux_tensors=[*self.mask_tensors, *slopes] or None,
            num_splits=min(batch.case.splits, 256) if self.splits else 1,  # 0: its own choice
            return_lse=True,
        )
        return out, lse if batch.case.kind == "mla" else lse.T  # from [heads, queries]

    def _tensors(self, batch: Batch) -> dict[str, Tensor]:
        """Return the call's tensor arguments.

        For MLA it takes the RoPE channels as q and k, and the latent ones as qv and v.
        """
        mla = batch.case.kind == "mla"
        queries = {"q": batch.q_pe, "qv": batch.q_nope} if mla else {"q": batch.q}
        if not self.paged:
            k, v = batch.unpaged()
            return {
                **queries,
                "k": k[..., batch.v_dim :] if mla else k,
                "v": v,
                "cu_seqlens_k": batch.cu_seqlens_k,
            }
        k, v = (batch.k_pe[:, :, None], batch.ckv[:, :, None]) if mla else (batch.k_cache, batch.v_cache)
        if batch.layout == "HND":
            k, v = k.transpose(1, 2), v.transpose(1, 2)
        return {**queries, "k": k, "v": v, "page_table": batch.block_table, "seqused_k": batch.kv_lens}
