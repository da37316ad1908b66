"""Quantises new MLA tokens into a cache of a packed format."""

import torch
from torch import Tensor
from torch.compiler import is_compiling

from checksame_kernels.families.settings import MLA_ROPE_DIM
from checksame_kernels.families.topk import CACHE_FORMATS, TopkOperands
from checksame_kernels.ops.append import check_slots
from checksame_kernels.ops.library import define
from checksame_kernels.ops.packed_cache import token_pool
from checksame_kernels.runtime.arguments import check_choice, check_tensor, rows_of
from checksame_kernels.runtime.build import Specialisation, sources_in_use
from checksame_kernels.runtime.chips import resolve
from checksame_kernels.runtime.launch import Launch, PreparedRecipes, load, recipes
from checksame_kernels.runtime.launcher import launcher
from checksame_kernels.runtime.params import PackParams

_ARGUMENTS = ("tokens", "slot_mapping", "ckv", "k_pe", "cache")
_BINDINGS = {
    "slot_mapping": "slot_mapping",
    "ckv.data": "ckv",
    "k_pe.data": "k_pe",
    "rows.data": "cache",
    "scales.data": "cache",
}


def pack_kernel(cache_format: str) -> Specialisation:
    return TopkOperands.packed(cache_format).specialise("topk/pack_tokens.cu", 128)


def append_mla_packed(
    ckv: Tensor, k_pe: Tensor, slot_mapping: Tensor, cache: Tensor, cache_format: str
) -> None:
    """Quantises row i of `ckv` to e4m3, and stores it with that of `k_pe` at the slot `slot_mapping[i]`.

    Both are bf16. `k_pe` is `[tokens, 64]`, and `ckv` has the other channels: 512 for "fp8_ds_mla", 448 for
    "fp8_v4". Scales are powers of two. `slot_mapping` is as for `append_kv_slots`.
    """
    if is_compiling():
        return _OPERATOR(ckv, k_pe, slot_mapping, cache, cache_format)
    return launcher().call(_calls, b"000", slot_mapping, ckv, k_pe, cache, cache_format, sources_in_use.get())


def _checked(
    slot_mapping: Tensor, ckv: Tensor, k_pe: Tensor, cache: Tensor, cache_format: str, _sources: str
) -> bytes:
    check_choice("cache_format", cache_format, tuple(CACHE_FORMATS))
    operands = TopkOperands.packed(cache_format)
    check_slots(slot_mapping, "ckv", ckv, {"dim": operands.dim - MLA_ROPE_DIM})
    check_choice("the dtype of ckv", ckv.dtype, [torch.bfloat16])
    check_tensor("k_pe", k_pe, {"tokens": len(ckv), "dim": MLA_ROPE_DIM}, [ckv.dtype], ckv.device)
    pool, device = token_pool("cache", cache, operands, ckv.device), resolve(ckv.device)
    rows = rows_of("ckv", ckv[:, None]), rows_of("k_pe", k_pe[:, None])
    slots = slot_mapping.itemsize, pool.page_size, slot_mapping.stride(0), pool.slots
    params = PackParams(0, *rows, pool.rows, pool.scales, *slots)
    return recipes(
        device, _ARGUMENTS, Launch(load(pack_kernel(cache_format), device), params, _BINDINGS, "tokens")
    )


_calls = PreparedRecipes(_checked)
_OPERATOR = define(
    "append_mla_packed(Tensor ckv, Tensor k_pe, Tensor slot_mapping, Tensor(a!) cache, "
    "str cache_format) -> ()",
    append_mla_packed,
)
