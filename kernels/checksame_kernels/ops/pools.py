"""Checks a KV cache, however it is held, and reduces it to the strides that the kernels take."""

from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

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
    """What a call expects of its cache."""

    kv_heads: int
    k_dim: int
    v_dim: int
    dtypes: Collection[torch.dtype]
    device: torch.device


@dataclass(frozen=True)
class Pools:
    """A checked cache. Each pool's `data` is an offset from the tensor that `owners` names for it."""

    k: Pool
    v: Pool
    owners: tuple[str, ...]  # "k_cache" or "v_cache"; none for pointer pages, which the table locates
    pages: int  # 0 for pointer pages
    page_size: int
    dtype: torch.dtype

    def bindings(self, k_field: str, v_field: str) -> dict[str, str]:
        """Returns the bindings of a launch whose parameters hold the pools in these fields."""
        return dict(zip((f"{k_field}.data", f"{v_field}.data"), self.owners, strict=False))


def kv_pools(
    k_cache: Tensor | PointerPages,
    v_cache: Tensor | None,
    layout: str,
    table: HostTable | None,
    shape: CacheShape,
) -> Pools:
    """Checks a paged cache against `shape` and, if there is one, against the page table."""
    check_choice("layout", layout, _AXES)
    _check_page_kind(table, isinstance(k_cache, PointerPages))
    if v_cache is None and shape.k_dim != shape.v_dim:
        raise ValueError(
            f"K of dim {shape.k_dim} and V of dim {shape.v_dim} cannot share a pool: give v_cache"
        )
    if isinstance(k_cache, PointerPages):
        if v_cache is not None:
            raise ValueError("v_cache must be None: pointer pages hold both K and V")
        if table is None:
            raise ValueError("k_cache is a PointerPages, whose slots have no numbers: use append_kv")
        return _pointer_pools(k_cache, table, shape)

    sizes = {"page_size": table.page_size if table else None, "kv_heads": shape.kv_heads}
    page = {axis: sizes[axis] for axis in _AXES[layout]}
    v_owner, v_offset = "v_cache", 0
    if v_cache is None:
        axes = {"pages": None, "K and V": 2, **page, "dim": shape.k_dim}
        check_tensor("k_cache, without a v_cache,", k_cache, axes, shape.dtypes, shape.device)
        k_cache, v_cache = k_cache.unbind(1)
        v_owner, v_offset = "k_cache", v_cache.data_ptr() - k_cache.data_ptr()
    check_tensor("k_cache", k_cache, {"pages": None, **page, "dim": shape.k_dim}, shape.dtypes, shape.device)
    found = dict(zip(("pages", *page), k_cache.shape, strict=False))
    check_tensor("v_cache", v_cache, {**found, "dim": shape.v_dim}, [k_cache.dtype], shape.device)
    if table:
        table.check_pool(found["pages"])
    k, v = _pool("k_cache", k_cache, 0, layout), _pool("v_cache", v_cache, v_offset, layout)
    return Pools(k, v, ("k_cache", v_owner), found["pages"], found["page_size"], k_cache.dtype)


def mla_pools(ckv: Tensor, k_pe: Tensor, table: HostTable | None, shape: CacheShape) -> Pools:
    """Checks MLA's caches. The kernels take `ckv` in the place of K, and `k_pe` in that of V."""
    _check_page_kind(table, by_address=False)
    axes = {"pages": None, "page_size": table.page_size if table else None}
    pools, dtypes = [], shape.dtypes
    for name, cache, dim in (("the ckv cache", ckv, shape.k_dim), ("the k_pe cache", k_pe, shape.v_dim)):
        check_tensor(name, cache, {**axes, "dim": dim}, dtypes, shape.device)
        pools.append(Pool(0, *outer_strides(name, cache), 0))
        axes, dtypes = {"pages": cache.shape[0], "page_size": cache.shape[1]}, [cache.dtype]
    if table:
        table.check_pool(ckv.shape[0])
    return Pools(pools[0], pools[1], ("k_cache", "v_cache"), ckv.shape[0], ckv.shape[1], ckv.dtype)


def _check_page_kind(table: HostTable | None, by_address: bool) -> None:
    if table and table.by_address != by_address:
        kind = "int64 addresses, for PointerPages" if by_address else "int32 indices, for a pool"
        raise ValueError(f"kv_indices has the dtype {table.pages.dtype}; expected {kind}")


def _pool(name: str, cache: Tensor, offset: int, layout: str) -> Pool:
    page, slot, head = outer_strides(name, cache)
    return Pool(offset, page, *((slot, head) if layout == "NHD" else (head, slot)))


def _pointer_pools(cache: PointerPages, table: HostTable, shape: CacheShape) -> Pools:
    axes = {"layers": None, "K and V": 2, "kv_heads": shape.kv_heads, "page_size": table.page_size}
    check_tensor("a pointer page", cache.page, {**axes, "dim": shape.k_dim}, shape.dtypes, shape.device)
    check_count("layer", cache.layer, least=0)
    if cache.layer >= len(cache.page):
        raise ValueError(f"layer is {cache.layer}, but a page holds {len(cache.page)} layers")
    layer, half, head, slot = outer_strides("a pointer page", cache.page)
    k, v = (Pool(cache.layer * layer + offset, 1, slot, head) for offset in (0, half))
    return Pools(k, v, (), 0, table.page_size, cache.page.dtype)
