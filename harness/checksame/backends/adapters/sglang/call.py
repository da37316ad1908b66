"""Plans and runs one batch with SGLang's Triton decode or extend. Stand-alone scripts contain this file."""

from __future__ import annotations

import math
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    from checksame.problem import Batch

OPS = "sglang.kernels.ops.attention"
_SPLITS = 8  # the server's default


class KeyList:
    """Keys first[i] to end[i] of each request i, as SGLang lists them: with one index for each token."""

    def __init__(self, batch: Batch, first: np.ndarray, end: np.ndarray) -> None:
        indptr = np.concatenate([[0], np.cumsum(end - first)])
        request = np.repeat(np.arange(len(first)), end - first)
        position = np.arange(indptr[-1]) - indptr[request] + first[request]
        page = batch.host.block_table[request, position // batch.page_size]
        self.page, self.slot = torch.tensor(np.stack([page, position % batch.page_size]), device=batch.device)
        self.indptr = torch.tensor(indptr, dtype=torch.int32, device=batch.device)

    def pools(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Return K and V as views [slots, kv_heads, dim] of any layout, and the listed keys' slots."""
        k, v = (x.transpose(1, 2) if batch.layout == "HND" else x for x in (batch.k_cache, batch.v_cache))
        unit = k.stride(0) if batch.page_size == 1 else math.gcd(*k.stride()[:2])
        per_page, per_token = k.stride(0) // unit, k.stride(1) // unit
        slots = (len(k) - 1) * per_page + (batch.page_size - 1) * per_token + 1
        k, v = (
            x.as_strided((slots, *x.shape[2:]), (x.stride(0) // per_page, *x.stride()[2:])) for x in (k, v)
        )
        return k, v, torch.add(self.page * per_page, self.slot, alpha=per_token)


def score_mod(batch: Batch) -> dict[str, Any]:
    """Express ALiBi by SGLang's own score mod, which reads a bias for each token, head and distance."""
    if batch.alibi_slopes is None:
        return {}
    bias = -batch.alibi_slopes[:, None] * torch.arange(-(-batch.max_kv_len // 16) * 16, device=batch.device)
    mod = import_module(f"{OPS}.score_mod").relative_bias_score_mod
    return {"score_mod": mod, "aux_tensors": [bias.expand(len(batch.q), -1, -1)]}


class DecodeCall:
    MODULE = f"{OPS}.decode_attention"

    def __init__(self) -> None:
        self.function = import_module(self.MODULE).decode_attention_fwd

    def plan(self, batch: Batch) -> None:
        """List the keys within the window, as the server does: the kernel has no window."""
        end = batch.host.kv_lens
        first = (end - 1 - batch.window_left).clip(0) if batch.window_left >= 0 else 0 * end
        self.keys, self.splits = KeyList(batch, first, end), batch.case.splits or _SPLITS
        self.splits_of_each = torch.full_like(batch.kv_lens, self.splits)

    def run(self, batch: Batch, out: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output, and the LSE in base e. That leaves the sinks out."""
        k, v, slots = self.keys.pools(batch)
        lse = torch.empty(batch.q.shape[:2], device=batch.device)
        self.function(
            *(batch.q, k, v, out, self.keys.indptr, slots),
            attn_logits=torch.empty(*lse.shape, self.splits, batch.v_dim, device=batch.device),
            attn_lse=torch.empty(*lse.shape, self.splits, device=batch.device),
            num_kv_splits=self.splits_of_each,
            max_kv_splits=self.splits,
            sm_scale=batch.sm_scale,
            k_scale=batch.k_scale,
            v_scale=batch.v_scale,
            logit_cap=float(batch.logits_soft_cap),
            sinks=batch.sinks,
            has_mla=batch.case.kind == "mla",
            page_size=batch.page_size,
            lse_out=lse,
            **score_mod(batch),
        )
        return out, lse


class ExtendCall:
    MODULE = f"{OPS}.extend_attention"

    def __init__(self, wide_dots: bool) -> None:
        self.function, self.wide_dots = import_module(self.MODULE).extend_attention_fwd, wide_dots

    def plan(self, batch: Batch) -> None:
        """List the cached prefix, or the part of it within the window; and the queries' own tokens."""
        end, queries = batch.host.kv_lens, np.diff(batch.host.qo_indptr)
        first = (end - queries - batch.window_left).clip(0) if batch.window_left >= 0 else 0 * end
        self.prefix, self.new = KeyList(batch, first, end - queries), KeyList(batch, end - queries, end)
        self.masks: dict[str, Any] = {"custom_mask": None, "mask_indptr": None}
        if batch.custom_mask is not None or batch.tree_parents is not None:
            self.masks = {
                "custom_mask": torch.cat([batch.mask(i).flatten() for i in range(len(end))]),
                "mask_indptr": torch.tensor([0, *np.cumsum(queries * end)], device=batch.device),
                "skip_prefix_custom_mask": batch.custom_mask is None,  # a tree hides none of the prefix
                "window_kv_offsets": torch.tensor(first, device=batch.device),
            }

    def run(self, batch: Batch, out: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output, and the LSE in base e."""
        k, v, slots = self.prefix.pools(batch)
        new = self.new.pools(batch)[2]  # the kernel takes these apart from the cache, in the dtype of q
        k_new, v_new = (
            (x.view(torch.uint8)[new].view(x.dtype).float() * scale).to(batch.dtype)
            for x, scale in ((k, batch.k_scale), (v, batch.v_scale))
        )
        lse = torch.empty(batch.q.shape[:2], device=batch.device)
        self.function(
            *(batch.q, k_new, v_new, out, k, v, batch.qo_indptr, self.prefix.indptr, slots),
            is_causal=batch.causal,
            max_len_extend=batch.max_qo_len,
            k_scale=batch.k_scale,
            v_scale=batch.v_scale,
            sm_scale=batch.sm_scale,
            logit_cap=float(batch.logits_soft_cap),
            sliding_window_size=batch.window_left,
            sinks=batch.sinks,
            lse_extend=lse,
            page_size=batch.page_size,
            **self.masks,
            **score_mod(batch),
            **({"bf16_dot": True} if self.wide_dots else {}),
        )
        return out, lse
