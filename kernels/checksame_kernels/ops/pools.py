"""Reduces each way to hold a cache to the strides that the kernels take."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from checksame_kernels.families.settings import MLA_LATENT_DIM, MLA_ROPE_DIM
from checksame_kernels.planning.validation import HostTable
from checksame_kernels.runtime.arguments import check_choice, check_count, check_tensor, outer_strides
from checksame_kernels.runtime.params import Pool

_AXES = {"NHD": ("page_size", "kv_heads"), "HND": ("kv_heads", "page_size")}


@dataclass(frozen=True, eq=False)
class PointerPages:
    """A cache whose pages are separate allocations, named by address in the page table.

    `page` is any one of them, `[layers, 2, kv_heads, page_size, dim]`. All must have its strides.
    """

    page: Tensor
    layer: int


@dataclass(frozen=True)
class CacheShape:
    kv_heads: int
    k_dim: int
    v_dim: int
    dtypes: Collection[torch.dtype]
    device: torch.device


@dataclass(frozen=True)
class Pools:
    k: Pool
    v: Pool
    pages: int  # 0 for pointer pages
    dtype: torch.dtype


def kv_pools(
    k_cache: Tensor | PointerPages, v_cache: Tensor | None, layout: str, table: HostTable, shape: CacheShape
) -> Pools:
    check_choice("layout", layout, _AXES)
    _check_page_kind(table, isinstance(k_cache, PointerPages))
    if v_cache is None and shape.k_dim != shape.v_dim:
        raise ValueError(
            f"K of dim {shape.k_dim} and V of dim {shape.v_dim} cannot share a pool: give v_cache"
        )
    if isinstance(k_cache, PointerPages):
        if v_cache is not None:
            raise ValueError("v_cache must be None: pointer pages hold both K and V")
        return _pointer_pools(k_cache, table, shape)

    sizes = {"page_size": table.page_size, "kv_heads": shape.kv_heads}
    page = {axis: sizes[axis] for axis in _AXES[layout]}
    if v_cache is None:
        axes = {"pages": None, "K and V": 2, **page, "dim": shape.k_dim}
        check_tensor("k_cache, without a v_cache,", k_cache, axes, shape.dtypes, shape.device)
        k_cache, v_cache = k_cache.unbind(1)
    check_tensor("k_cache", k_cache, {"pages": None, **page, "dim": shape.k_dim}, shape.dtypes, shape.device)
    pages = k_cache.shape[0]
    check_tensor(
        "v_cache", v_cache, {"pages": pages, **page, "dim": shape.v_dim}, [k_cache.dtype], shape.device
    )
    table.check_pool(pages)
    return Pools(_pool("k_cache", k_cache, layout), _pool("v_cache", v_cache, layout), pages, k_cache.dtype)


def mla_pools(ckv: Tensor, k_pe: Tensor, table: HostTable, dtype: torch.dtype, device: torch.device) -> Pools:
    _check_page_kind(table, by_address=False)
    pages = None
    pools = []
    for name, cache, dim in (("the ckv cache", ckv, MLA_LATENT_DIM), ("the k_pe cache", k_pe, MLA_ROPE_DIM)):
        check_tensor(name, cache, {"pages": pages, "page_size": table.page_size, "dim": dim}, [dtype], device)
        pools.append(Pool(cache.data_ptr(), *outer_strides(name, cache), 0))
        pages = cache.shape[0]
    table.check_pool(ckv.shape[0])
    return Pools(pools[0], pools[1], ckv.shape[0], dtype)


def _check_page_kind(table: HostTable, by_address: bool) -> None:
    if table.by_address != by_address:
        kind = "int64 addresses, for PointerPages" if by_address else "int32 indices, for a pool"
        raise ValueError(f"kv_indices has the dtype {table.pages.dtype}; expected {kind}")


def _pool(name: str, cache: Tensor, layout: str) -> Pool:
    page, slot, head = outer_strides(name, cache)
    return Pool(cache.data_ptr(), page, *((slot, head) if layout == "NHD" else (head, slot)))


def _pointer_pools(cache: PointerPages, table: HostTable, shape: CacheShape) -> Pools:
    axes = {"layers": None, "K and V": 2, "kv_heads": shape.kv_heads, "page_size": table.page_size}
    check_tensor("a pointer page", cache.page, {**axes, "dim": shape.k_dim}, shape.dtypes, shape.device)
    check_count("layer", cache.layer, least=0)
    if cache.layer >= len(cache.page):
        raise ValueError(f"layer is {cache.layer}, but a page holds {len(cache.page)} layers")
    layer, half, head, slot = outer_strides("a pointer page", cache.page)
    k, v = (Pool(cache.layer * layer + offset, 1, slot, head) for offset in (0, half))
    return Pools(k, v, 0, cache.page.dtype)
