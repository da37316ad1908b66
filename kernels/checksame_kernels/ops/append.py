"""Writes new tokens' K and V into a paged cache, at places given by a page table or by a slot mapping."""

import torch
from torch import Tensor
from torch.compiler import is_compiling

from checksame_kernels.errors import PlanError
from checksame_kernels.families.settings import MLA_DIMS, MLA_LATENT_DIM, MLA_ROPE_DIM
from checksame_kernels.ops.library import define, outside_graphs
from checksame_kernels.ops.pools import CacheShape, PointerPages, Pools, kv_pools, mla_pools
from checksame_kernels.planning.page_table import PageTable
from checksame_kernels.planning.validation import HostTable, to_host
from checksame_kernels.runtime.arguments import (
    ELEMENT_NAMES,
    FP8,
    HALF_DTYPES,
    check_finite,
    check_tensor,
    rows_of,
)
from checksame_kernels.runtime.build import Specialisation, sources_in_use
from checksame_kernels.runtime.chips import resolve
from checksame_kernels.runtime.launch import PreparedRecipes, capture_test, recipes, small_launch
from checksame_kernels.runtime.launcher import launcher
from checksame_kernels.runtime.params import AppendParams

_ARGUMENTS = ("tokens", "places", "k", "v", "k_cache", "v_cache")


def append_kernel(dtype: torch.dtype) -> Specialisation:
    return Specialisation("sm80/append.cu", 128, defines=(("ELEMENT", ELEMENT_NAMES[dtype]),))


def append_kv_slots(
    k: Tensor,
    v: Tensor,
    slot_mapping: Tensor,
    k_cache: Tensor,
    v_cache: Tensor | None = None,
    layout: str = "NHD",
    k_scale: float = 1.0,
    v_scale: float = 1.0,
) -> None:
    """Writes row i of `k` and `v` to the slot `slot_mapping[i]`, which is `page * page_size + offset`.

    `slot_mapping` is int64 or int32, on the device, and only the kernel reads it: so a graph can capture this
    call. Rows past its end are skipped, and so are slots that are negative or past the pool.
    The other arguments are those of `append_kv`.
    """
    if is_compiling():
        return _KV_SLOTS(k, v, slot_mapping, k_cache, v_cache, layout, k_scale, v_scale)
    return launcher().call(
        _kv_calls,
        b"000",
        slot_mapping,
        k,
        v,
        k_cache,
        v_cache,
        layout,
        k_scale,
        v_scale,
        sources_in_use.get(),
    )


def append_mla_slots(
    ckv: Tensor,
    k_pe: Tensor,
    slot_mapping: Tensor,
    ckv_cache: Tensor,
    k_pe_cache: Tensor,
    k_scale: float = 1.0,
) -> None:
    """`append_kv_slots` for MLA. The other arguments are those of `append_mla`."""
    if is_compiling():
        return _MLA_SLOTS(ckv, k_pe, slot_mapping, ckv_cache, k_pe_cache, k_scale)
    return launcher().call(
        _mla_calls, b"000", slot_mapping, ckv, k_pe, ckv_cache, k_pe_cache, k_scale, sources_in_use.get()
    )


def append_kv(
    k: Tensor,
    v: Tensor,
    table: PageTable,
    k_cache: Tensor | PointerPages,
    v_cache: Tensor | None = None,
    layout: str = "NHD",
    k_scale: float = 1.0,
    v_scale: float = 1.0,
) -> None:
    """Stores each request's rows of `k` and `v`, `[tokens, kv_heads, dim]`, as its last tokens.

    So the table's lengths already count them. An fp8 cache stores `k / k_scale`, saturated at 448.
    Each call checks the table on the host; `append_kv_slots` is cheaper, and can be captured.
    """
    # An operator cannot declare that it writes to pages which it is given only as addresses.
    if is_compiling() and not isinstance(k_cache, PointerPages):
        return _KV(k, v, *_table_arguments(table), k_cache, v_cache, layout, k_scale, v_scale)
    return _append_kv(k, v, table, k_cache, v_cache, layout, k_scale, v_scale)


def append_mla(
    ckv: Tensor, k_pe: Tensor, table: PageTable, ckv_cache: Tensor, k_pe_cache: Tensor, k_scale: float = 1.0
) -> None:
    """`append_kv` for MLA. Rows are `[tokens, dim]` and caches `[pages, page_size, dim]`, for each part."""
    if is_compiling():
        return _MLA(ckv, k_pe, *_table_arguments(table), ckv_cache, k_pe_cache, k_scale)
    host = _fetch_table(table, "ckv", ckv, {"dim": _mla_dim(ckv, MLA_LATENT_DIM)})
    append = _prepare_mla(ckv, k_pe, host, ckv_cache, k_pe_cache, k_scale)
    return launcher().launch(append, host.tokens, _places(host, ckv.device), ckv, k_pe, ckv_cache, k_pe_cache)


@outside_graphs
def _append_kv(
    k: Tensor,
    v: Tensor,
    table: PageTable,
    k_cache: Tensor | PointerPages,
    v_cache: Tensor | None,
    layout: str,
    k_scale: float,
    v_scale: float,
) -> None:
    host = _fetch_table(table, "k", k, {"kv_heads": None, "dim": None})
    pools = _checked_kv(k, v, host, k_cache, v_cache, layout, k_scale, v_scale)
    places, append = _places(host, k.device), _prepare({"k": k, "v": v}, pools, k_scale, v_scale)
    launcher().launch(append, host.tokens, places, k, v, k_cache if pools.owners else None, v_cache)


@PreparedRecipes
def _kv_calls(
    slot_mapping: Tensor,
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor | None,
    layout: str,
    k_scale: float,
    v_scale: float,
    _sources: str,
) -> bytes:
    check_slots(slot_mapping, "k", k, {"kv_heads": None, "dim": None})
    pools = _checked_kv(k, v, None, k_cache, v_cache, layout, k_scale, v_scale)
    return _prepare({"k": k, "v": v}, pools, k_scale, v_scale, slot_mapping)


@PreparedRecipes
def _mla_calls(
    slot_mapping: Tensor,
    ckv: Tensor,
    k_pe: Tensor,
    ckv_cache: Tensor,
    k_pe_cache: Tensor,
    k_scale: float,
    _sources: str,
) -> bytes:
    check_slots(slot_mapping, "ckv", ckv, {"dim": _mla_dim(ckv, MLA_LATENT_DIM)})
    return _prepare_mla(ckv, k_pe, None, ckv_cache, k_pe_cache, k_scale, slot_mapping)


def _fetch_table(table: PageTable, name: str, rows: Tensor, row_axes: dict[str, int | None]) -> HostTable:
    if isinstance(rows, Tensor) and capture_test(resolve(rows.device))():
        raise PlanError(
            "an append reads its page table on the host, so it cannot be captured in a graph: "
            "use append_kv_slots or append_mla_slots"
        )
    host = to_host(table)
    check_tensor(name, rows, {"tokens": host.tokens, **row_axes}, HALF_DTYPES)
    return host


def _places(table: HostTable, device: torch.device) -> Tensor:
    return torch.from_numpy(table.appended_slots()).to(device)


def check_slots(slot_mapping: Tensor, name: str, rows: Tensor, row_axes: dict[str, int | None]) -> None:
    check_tensor(name, rows, {"tokens": None, **row_axes}, HALF_DTYPES)
    check_tensor("slot_mapping", slot_mapping, {"tokens": None}, (torch.int64, torch.int32), rows.device)
    if len(slot_mapping) > len(rows):
        raise ValueError(f"slot_mapping has {len(slot_mapping)} slots, but {name} has {len(rows)} tokens")


def _checked_kv(
    k: Tensor,
    v: Tensor,
    table: HostTable | None,
    k_cache: Tensor | PointerPages,
    v_cache: Tensor | None,
    layout: str,
    k_scale: float,
    v_scale: float,
) -> Pools:
    tokens, kv_heads, k_dim = k.shape
    check_tensor("v", v, {"tokens": tokens, "kv_heads": kv_heads, "dim": None}, [k.dtype], k.device)
    if k_dim % 8 or v.shape[2] % 8:
        raise ValueError(f"k and v have the dims {k_dim} and {v.shape[2]}; expected multiples of 8")
    shape = CacheShape(kv_heads, k_dim, v.shape[2], (k.dtype, FP8), k.device)
    pools = kv_pools(k_cache, v_cache, layout, table, shape)
    _check_scales(pools, k_scale=k_scale, v_scale=v_scale)
    return pools


def _check_scales(pools: Pools, **scales: float) -> None:
    for name, scale in scales.items():
        check_finite(name, scale, positive=True)
        if scale != 1 and pools.dtype != FP8:
            raise ValueError(f"{name} is {scale}, but only an fp8 cache is scaled; this one is {pools.dtype}")


def _mla_dim(rows: Tensor, usual: int) -> int:
    """Returns the expected width of MLA's latent or RoPE part: that of `rows` if supported, else `usual`."""
    widths = {v if usual == MLA_LATENT_DIM else qk - v for qk, v in MLA_DIMS}
    return rows.shape[1] if isinstance(rows, Tensor) and rows.ndim == 2 and rows.shape[1] in widths else usual


def _prepare_mla(
    ckv: Tensor,
    k_pe: Tensor,
    table: HostTable | None,
    ckv_cache: Tensor,
    k_pe_cache: Tensor,
    k_scale: float,
    slot_mapping: Tensor | None = None,
) -> bytes:
    check_tensor(
        "k_pe", k_pe, {"tokens": len(ckv), "dim": _mla_dim(k_pe, MLA_ROPE_DIM)}, [ckv.dtype], ckv.device
    )
    shape = CacheShape(1, ckv.shape[1], k_pe.shape[1], (ckv.dtype, FP8), ckv.device)
    pools = mla_pools(ckv_cache, k_pe_cache, table, shape)
    _check_scales(pools, k_scale=k_scale)
    return _prepare({"ckv": ckv[:, None], "k_pe": k_pe[:, None]}, pools, k_scale, k_scale, slot_mapping)


def _prepare(
    rows: dict[str, Tensor], pools: Pools, k_scale: float, v_scale: float, slot_mapping: Tensor | None = None
) -> bytes:
    """Returns the recipe for a launch of the append kernel, on the _ARGUMENTS.

    Without a `slot_mapping`, the launch takes the (page, offset) pairs of `_places`.
    """
    k, v = rows.values()
    sizes = (k.shape[1], k.shape[2], v.shape[2], pools.dtype == FP8)
    sources = (rows_of(name, tensor) for name, tensor in rows.items())
    params = AppendParams(0, *sources, pools.k, pools.v, *sizes, k_scale, v_scale)
    if slot_mapping is not None:
        params.slot_bytes, params.slot_stride = slot_mapping.itemsize, slot_mapping.stride(0)
        params.page_size, params.pool_slots = pools.page_size, pools.pages * pools.page_size
    if not len(k):
        return b""
    bindings = {"places": "places", "k.data": "k", "v.data": "v", **pools.bindings("k_pool", "v_pool")}
    device = resolve(k.device)
    return recipes(
        device, _ARGUMENTS, small_launch(append_kernel(k.dtype), device, params, bindings, "tokens")
    )


def _table_arguments(table: PageTable) -> tuple[list[Tensor], int]:
    return [table.qo_indptr, table.kv_indptr, table.kv_indices, table.kv_last_page_len], table.page_size


def _table_of(arrays: list[Tensor], page_size: int) -> PageTable:
    return PageTable(arrays[0], arrays[1], arrays[2], arrays[3], page_size)


_CACHES = "Tensor(a!) k_cache, Tensor(b!)? v_cache, str layout, float k_scale, float v_scale"
_MLA_CACHES = "Tensor(a!) ckv_cache, Tensor(b!) k_pe_cache, float k_scale"
_KV_SLOTS = define(
    f"append_kv_slots(Tensor k, Tensor v, Tensor slot_mapping, {_CACHES}) -> ()", append_kv_slots
)
_MLA_SLOTS = define(
    f"append_mla_slots(Tensor ckv, Tensor k_pe, Tensor slot_mapping, {_MLA_CACHES}) -> ()", append_mla_slots
)
_KV = define(
    f"append_kv(Tensor k, Tensor v, Tensor[] table, int page_size, {_CACHES}) -> ()",
    lambda k, v, arrays, page_size, *caches: append_kv(k, v, _table_of(arrays, page_size), *caches),
)
_MLA = define(
    f"append_mla(Tensor ckv, Tensor k_pe, Tensor[] table, int page_size, {_MLA_CACHES}) -> ()",
    lambda ckv, k_pe, arrays, page_size, *caches: append_mla(
        ckv, k_pe, _table_of(arrays, page_size), *caches
    ),
)
