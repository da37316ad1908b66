"""torch's FlexAttention, request by request, on K and V read back from the cache.

It is compiled on a GPU, and runs unfused on a CPU. Heads become the batch axis, lengths are padded to whole
blocks, and options are tensors, so that only a new dtype or head dim needs another compilation.
"""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from checksame.attention.masks.mask_mod import MaskMod
from checksame.attention.scores.user_score_mod import UserScoreMod
from checksame.backends.adapters.common import ANY_LENGTHS, EVERY_MASK, import_peer
from checksame.backends.protocol import Contract, Unsupported
from checksame.problem import Batch

_BLOCK = 128
_MOST_SCORES = 2**28  # of one request; a block mask is built from a dense one
_MOST_COMPILATIONS = 256
# The default tiles take minutes to compile with a mask that is read from memory.
_TILES = {"BLOCK_M": 32, "BLOCK_N": 32, "num_stages": 1, "num_warps": 4, "FORCE_USE_FLEX_ATTENTION": True}


class Flex:
    version = str(torch.__version__)

    def __init__(self, device: torch.device, mods: bool = False) -> None:
        self._flex = import_peer("torch.nn.attention.flex_attention")
        self.contract = self.declare(mods)

    @staticmethod
    def declare(mods: bool = False) -> Contract:
        """Return the contract. With `mods` it has the example mask_mod and score_mod."""
        contract = Contract(
            dtypes=("fp16", "bf16", "fp32"),
            head_dims=(64, 128),
            **ANY_LENGTHS,
            **EVERY_MASK,
            alibi=True,
            soft_cap=True,
            hnd=True,
            pointers=True,
            same_bits=("rerun", "pages"),
        )
        examples = {**MaskMod.example, **UserScoreMod.example}
        return replace(contract, **examples) if mods else contract

    def run(self, batch: Batch) -> tuple[Tensor, Tensor]:
        k, v = batch.unpaged()
        out = torch.zeros(batch.out_shape, dtype=batch.dtype, device=batch.device)
        lse = torch.full(batch.out_shape[:2], -torch.inf, device=batch.device)
        qo_lens, kv_lens = batch.case.qo_lens, batch.case.kv_lens
        lengths = zip(qo_lens, accumulate(qo_lens), kv_lens, accumulate(kv_lens), strict=True)
        with torch._dynamo.config.patch(cache_size_limit=_MOST_COMPILATIONS), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that it runs unfused, and of newer spellings of return_lse
            for request, (m, q_end, n, k_end) in enumerate(lengths):
                rows, keys = slice(q_end - m, q_end), slice(k_end - n, k_end)
                if m and n:
                    out[rows], lse[rows] = self._attend(batch, request, batch.q[rows], k[keys], v[keys])
        return out, lse

    def _attend(self, batch: Batch, request: int, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        m, n, on_gpu = len(q), len(k), batch.device.type == "cuda"
        if batch.q_heads * (m + _BLOCK) * (n + _BLOCK) > _MOST_SCORES:
            raise Unsupported(f"{m} queries over {n} keys are too many for a dense mask")
        k, v = (x.repeat_interleave(batch.case.group, dim=1) for x in (k, v))
        q, k, v = (_by_head(x if on_gpu else x.float(), _BLOCK if on_gpu else 1) for x in (q, k, v))
        case = batch.case.without(*(f for f in batch.case.attention.features if f.from_backend))
        built_in = case.attention.request_mask(case.shape, request, batch.device)
        visible = pad(built_in, (0, k.shape[2] - n, 0, q.shape[2] - m))
        mask_mod, score_mod = _mods(
            batch, visible, *(q.new_tensor(x, dtype=torch.int32) for x in (request, n - m))
        )
        blocks = self._flex.create_block_mask(mask_mod, len(q), None, *visible.shape, device=batch.device)
        attend = _compiled(self._flex.flex_attention) if on_gpu else self._flex.flex_attention
        out, lse = attend(q, k, v, score_mod, blocks, scale=1.0, return_lse=True, kernel_options=_TILES)
        return out[:, 0, :m].transpose(0, 1).to(batch.dtype), lse[:, 0, :m].T


def _mods(batch: Batch, visible: Tensor, request: Tensor, context: Tensor) -> tuple[Any, Any]:
    """Return the mask_mod and the score_mod of one request. Their first argument is the query head."""
    numbers = (batch.sm_scale, batch.logits_soft_cap, batch.logits_soft_cap or 1.0)
    scale, cap, divisor = (torch.tensor(x, dtype=torch.float32, device=batch.device) for x in numbers)
    slopes = scale.new_zeros(batch.q_heads) if batch.alibi_slopes is None else batch.alibi_slopes
    own_mask, own_score = (mod and mod.function for mod in (batch.mask_mod, batch.score_mod))

    def mask_mod(head: Tensor, _: Tensor, row: Tensor, key: Tensor) -> Tensor:
        return (
            visible[row, key] & own_mask(request, head, row + context, key) if own_mask else visible[row, key]
        )

    def score_mod(score: Tensor, head: Tensor, _: Tensor, row: Tensor, key: Tensor) -> Tensor:
        score = score * scale
        score = torch.where(cap > 0, cap * torch.tanh(score / divisor), score)
        score = score - slopes[head] * (row + context - key).abs()
        return own_score(score, request, head, row + context, key) if own_score else score

    return mask_mod, score_mod


def _by_head(x: Tensor, multiple: int) -> Tensor:
    """Turn [tokens, heads, dim] into [heads, 1, tokens, dim], with the tokens padded to a multiple."""
    return pad(x.transpose(0, 1), (0, 0, 0, -len(x) % multiple)).contiguous()[:, None]


@cache
def _compiled(flex_attention: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=True)
