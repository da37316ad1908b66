"""Merges attention results over disjoint sets of keys."""

import math

import torch
from torch import Tensor

from checksame_kernels.arguments import CHUNK_BYTES, ELEMENT_NAMES, check_tensor
from checksame_kernels.build import Specialisation
from checksame_kernels.chips import resolve
from checksame_kernels.launch import load
from checksame_kernels.params import MergeParams

_THREADS = 128
_FEW_PARTS, _MANY_PARTS = 4, 16  # loads in flight for each thread; more would leave room for fewer threads


def merge_kernel(dtype: torch.dtype, in_chunks: bool = True, many_parts: bool = False) -> Specialisation:
    defines = (
        ("ELEMENT", ELEMENT_NAMES[dtype]),
        ("WIDTH", CHUNK_BYTES // dtype.itemsize if in_chunks else 1),
        ("BATCH", _MANY_PARTS if many_parts else _FEW_PARTS),
    )
    return Specialisation("sm80/merge.cu", _THREADS, defines=defines)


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
        row_bytes = dim * outs.element_size()
        in_chunks = math.gcd(row_bytes, outs.data_ptr()) % CHUNK_BYTES == 0
        threads = rows * max(row_bytes // CHUNK_BYTES if in_chunks else dim, 1)
        kernel = merge_kernel(outs.dtype, in_chunks, parts > _FEW_PARTS)
        load(kernel, resolve(outs.device)).launch(-(-threads // _THREADS), params)
    return out, lse
