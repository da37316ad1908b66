"""Merges attention results over disjoint sets of keys, as after cascade or context-parallel attention."""

import math
from collections.abc import Callable
from functools import lru_cache

import torch
from torch import Tensor
from torch.compiler import is_compiling

from checksame_kernels.ops.library import define
from checksame_kernels.runtime.arguments import CHUNK_BYTES, ELEMENT_NAMES, check_tensor
from checksame_kernels.runtime.build import Specialisation, sources_in_use
from checksame_kernels.runtime.chips import resolve
from checksame_kernels.runtime.launch import PreparedCalls, allocator, prepare, small_launch
from checksame_kernels.runtime.launcher import launcher
from checksame_kernels.runtime.params import MergeParams

_THREADS = 128
BATCHES = (2, 8, 16)  # how many parts a thread loads at once
_BYTES_IN_FLIGHT = 128  # for a thread; more would leave registers for fewer threads
_ARGUMENTS = ("outs", "lses", "out", "lse", "rows", "blocks")
_BATCH_SIZES = 512  # for which a layout keeps its sizes

Form = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # sizes, strides, dtype
Merge = Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor]]  # of outs, lses and the number of tokens
_calls: PreparedCalls[Merge] = PreparedCalls()


def _thread_shape(dtype: torch.dtype, parts: int, alignment: int) -> tuple[int, int]:
    """Returns how many parts, and how many channels of each, a thread loads at once."""
    batch = next((size for size in BATCHES if size >= parts), BATCHES[-1])
    return batch, math.gcd(alignment, CHUNK_BYTES, _BYTES_IN_FLIGHT // batch) // dtype.itemsize


def merge_kernel(dtype: torch.dtype, parts: int = 2, alignment: int = CHUNK_BYTES) -> Specialisation:
    batch, width = _thread_shape(dtype, parts, alignment)
    defines = (("ELEMENT", ELEMENT_NAMES[dtype]), ("WIDTH", width), ("BATCH", batch))
    return Specialisation("sm80/merge.cu", _THREADS, defines=defines)


def merge(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """Merges outputs `[parts, tokens, heads, dim]` by their base-e fp32 LSEs `[parts, tokens, heads]`.

    Returns the output and the LSE. A part whose LSE is -inf is left out, whatever its output holds.
    """
    if is_compiling():
        return _OPERATOR(outs, lses)
    key, tokens = launcher().describe(b"11", outs, lses, sources_in_use.get())
    return (_calls.get(key) or _calls.keep(key, _prepare(outs, lses)))(outs, lses, tokens)


def _prepare(outs: Tensor, lses: Tensor) -> Merge:
    check_tensor("outs", outs, dict.fromkeys(("parts", "tokens", "heads", "dim")), ELEMENT_NAMES)
    parts, tokens, heads, dim = outs.shape
    check_tensor(
        "lses", lses, {"parts": parts, "tokens": tokens, "heads": heads}, [torch.float32], outs.device
    )
    if not tokens * heads:
        return lambda outs, lses, _: _empty_results(outs, lses)
    if not (outs.is_contiguous() and lses.is_contiguous()):
        return lambda outs, lses, _: merge(outs.contiguous(), lses.contiguous())

    device, shape = resolve(outs.device), (outs.dtype, parts, math.gcd(dim * outs.itemsize, outs.data_ptr()))
    params, bindings = MergeParams(parts=parts, dim=dim), {name: name for name in _ARGUMENTS[:-1]}
    launch = prepare(
        device, _ARGUMENTS, small_launch(merge_kernel(*shape), device, params, bindings, "blocks")
    )
    threads_per_token = heads * max(dim // _thread_shape(*shape)[1], 1)
    allocate, dtype = allocator(device), outs.dtype

    @lru_cache(maxsize=_BATCH_SIZES)
    def sizes_for(tokens: int) -> tuple[Form, Form, int, int]:
        out, lse = (
            ((tokens, heads, dim), (heads * dim, dim, 1), dtype),
            ((tokens, heads), (heads, 1), torch.float32),
        )
        return out, lse, tokens * heads, -(-tokens * threads_per_token // _THREADS)

    def call(outs: Tensor, lses: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
        out_form, lse_form, rows, blocks = sizes_for(tokens)
        out, lse = allocate(*out_form), allocate(*lse_form)
        launch(outs, lses, out, lse, rows, blocks)
        return out, lse

    return call


def _empty_results(outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    return outs.new_empty(outs.shape[1:]), lses.new_empty(lses.shape[1:])


_OPERATOR = define("merge(Tensor outs, Tensor lses) -> (Tensor, Tensor)", merge, _empty_results)
