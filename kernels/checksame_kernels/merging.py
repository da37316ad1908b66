"""Merges attention results over disjoint sets of keys."""

import torch
from torch import Tensor

from checksame_kernels.arguments import ELEMENT_NAMES, check_tensor
from checksame_kernels.build import Specialisation
from checksame_kernels.chips import resolve
from checksame_kernels.launch import load
from checksame_kernels.params import MergeParams


def merge_kernel(dtype: torch.dtype) -> Specialisation:
    return Specialisation("sm80/merge.cu", 128, defines=(("ELEMENT", ELEMENT_NAMES[dtype]),))


def merge(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """From `[parts, tokens, heads, dim]` and base-e fp32 `[parts, tokens, heads]`, the output and the LSE.

    A part whose LSE is -inf is left out, whatever its output holds.
    """
    check_tensor("outs", outs, dict.fromkeys(("parts", "tokens", "heads", "dim")), ELEMENT_NAMES)
    parts, tokens, heads, dim = outs.shape
    check_tensor(
        "lses", lses, {"parts": parts, "tokens": tokens, "heads": heads}, [torch.float32], outs.device
    )
    outs, lses = outs.contiguous(), lses.contiguous()
    out, lse = outs.new_empty(tokens, heads, dim), lses.new_empty(tokens, heads)
    if rows := tokens * heads:
        params = MergeParams(*(tensor.data_ptr() for tensor in (outs, lses, out, lse)), parts, rows, dim)
        load(merge_kernel(outs.dtype), resolve(outs.device)).launch(rows, params)
    return out, lse
