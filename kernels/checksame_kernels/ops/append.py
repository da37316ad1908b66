"""Appends tokens to a paged cache. A request's rows become its last tokens, so the table counts them."""

import torch
from torch import Tensor

from checksame_kernels.errors import PlanError
from checksame_kernels.ops.pools import (
    MLA_LATENT_DIM,
    MLA_ROPE_DIM,
    CacheShape,
    PointerPages,
    Pools,
    kv_pools,
    mla_pools,
)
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
from checksame_kernels.runtime.build import Specialisation
from checksame_kernels.runtime.chips import resolve
from checksame_kernels.runtime.launch import is_capturing, load
from checksame_kernels.runtime.params import AppendParams


def append_kernel(dtype: torch.dtype) -> Specialisation:
    return Specialisation("sm80/append.cu", 128, defines=(("ELEMENT", ELEMENT_NAMES[dtype]),))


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
    """`k` and `v` are `[tokens, kv_heads, dim]`. An fp8 cache stores `k / k_scale`, saturated at 448."""
    host = _fetch_table(table, "k", k, {"kv_heads": None, "dim": None})
    tokens, kv_heads, k_dim = k.shape
    check_tensor("v", v, {"tokens": tokens, "kv_heads": kv_heads, "dim": None}, [k.dtype], k.device)
    if k_dim % 8 or v.shape[2] % 8:
        raise ValueError(f"k and v have the dims {k_dim} and {v.shape[2]}; expected multiples of 8")
    shape = CacheShape(kv_heads, k_dim, v.shape[2], (k.dtype, FP8), k.device)
    pools = kv_pools(k_cache, v_cache, layout, host, shape)
    for name, scale in (("k_scale", k_scale), ("v_scale", v_scale)):
        check_finite(name, scale, positive=True)
        if scale != 1 and pools.dtype != FP8:
            raise ValueError(f"{name} is {scale}, but only an fp8 cache is scaled; this one is {pools.dtype}")
    _append({"k": k, "v": v}, host, pools, k_scale, v_scale)


def append_mla(ckv: Tensor, k_pe: Tensor, table: PageTable, ckv_cache: Tensor, k_pe_cache: Tensor) -> None:
    """`ckv` is `[tokens, 512]` and `k_pe` `[tokens, 64]`; the caches are `[pages, page_size, dim]`."""
    host = _fetch_table(table, "ckv", ckv, {"dim": MLA_LATENT_DIM})
    check_tensor("k_pe", k_pe, {"tokens": host.tokens, "dim": MLA_ROPE_DIM}, [ckv.dtype], ckv.device)
    pools = mla_pools(ckv_cache, k_pe_cache, host, ckv.dtype, ckv.device)
    _append({"ckv": ckv[:, None], "k_pe": k_pe[:, None]}, host, pools, 1.0, 1.0)


def _fetch_table(table: PageTable, name: str, rows: Tensor, row_axes: dict[str, int | None]) -> HostTable:
    if isinstance(rows, Tensor) and is_capturing(resolve(rows.device)):
        raise PlanError("an append reads its page table on the host, so it cannot be captured in a graph")
    host = to_host(table)
    check_tensor(name, rows, {"tokens": host.tokens, **row_axes}, HALF_DTYPES)
    return host


def _append(rows: dict[str, Tensor], table: HostTable, pools: Pools, k_scale: float, v_scale: float) -> None:
    k, v = rows.values()
    places = torch.from_numpy(table.appended_slots()).to(k.device)
    sizes = (k.shape[1], k.shape[2], v.shape[2], pools.dtype == FP8)
    sources = (rows_of(name, tensor) for name, tensor in rows.items())
    params = AppendParams(places.data_ptr(), *sources, pools.k, pools.v, *sizes, k_scale, v_scale)
    if table.tokens:
        load(append_kernel(k.dtype), resolve(k.device)).launch(table.tokens, params)
