"""Merges attention results over disjoint sets of keys."""

import math

import torch
from torch import Tensor

from checksame_kernels.runtime.arguments import CHUNK_BYTES, ELEMENT_NAMES, check_tensor
from checksame_kernels.runtime.build import Specialisation
from checksame_kernels.runtime.chips import resolve
from checksame_kernels.runtime.launch import load
from checksame_kernels.runtime.params import MergeParams

_THREADS = 128
BATCHES = (2, 8, 16)  # parts that a thread has in flight
_BYTES_IN_FLIGHT = 128  # more would leave registers for fewer threads


def _shape(dtype: torch.dtype, parts: int, alignment: int) -> tuple[int, int]:
    """The parts and the channels that a thread takes at once."""
    batch = next((size for size in BATCHES if size >= parts), BATCHES[-1])
    return batch, math.gcd(alignment, CHUNK_BYTES, _BYTES_IN_FLIGHT // batch) // dtype.itemsize


def merge_kernel(dtype: torch.dtype, parts: int = 2, alignment: int = CHUNK_BYTES) -> Specialisation:
    batch, width = _shape(dtype, parts, alignment)
    defines = (("ELEMENT", ELEMENT_NAMES[dtype]), ("WIDTH", width), ("BATCH", batch))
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
        shape = (outs.dtype, parts, math.gcd(dim * outs.element_size(), outs.data_ptr()))
        kernel, threads = merge_kernel(*shape), rows * max(dim // _shape(*shape)[1], 1)
        load(kernel, resolve(outs.device)).launch(-(-threads // _THREADS), params)
    return out, lse
