"""Reads the caches of a user's own call: packed formats, and the rows that top-k slots name."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from checksame.attention.building import features_in
from checksame.attention.description import Attention
from checksame.attention.formats.packed import PackedCache
from checksame.attention.masks.top_k import integer_array
from checksame.basics.tensors import FP8, bits, offsets, ragged
from checksame.errors import require


def packed_format(name: str) -> PackedCache:
    (form,) = features_in({"cache_format": name})
    assert isinstance(form, PackedCache)
    return form


def named_rows(
    tokens: int, dim: int, pools: dict[str, tuple[Any, Any, Any]], cache_format: str
) -> tuple[Tensor, dict[str, Any]]:
    """Return the rows [keys, 1, dim] that any list names, and the lists as positions among those.

    `pools` has (cache, slots, lens) under each prefix of a Batch's attributes. A negative slot, or one
    past the pool, names no row.
    """
    rows, arguments, before = [], dict[str, Any](), 0
    for prefix, (cache, slots, lens) in pools.items():
        if cache is None and slots is None and prefix:
            continue
        require(slots is not None, f"{prefix}cache needs {prefix}topk_slots")
        pages = _pages(f"{prefix}cache", cache, dim, cache_format)
        flat = slots.flatten(0, -2) if isinstance(slots, Tensor) and slots.ndim > 2 else slots
        listed = integer_array(f"{prefix}topk_slots", flat, (tokens, None))
        valid, pool_slots = listed >= 0, pages.shape[0] * pages.shape[1]
        if lens is not None:
            lengths = integer_array(f"{prefix}topk_lens", lens, (tokens,))
            valid &= np.arange(listed.shape[1]) < lengths[:, None]
        require(
            not valid.any() or (listed[valid] < pool_slots).any(),
            f"every slot in {prefix}topk_slots lies past the {pool_slots} slots of {prefix}cache",
        )
        valid &= listed < pool_slots
        named = np.unique(listed[valid])
        arguments[f"{prefix}topk_indices"] = torch.from_numpy(
            np.where(valid, before + named.searchsorted(listed), -1)
        )
        page, slot = (torch.from_numpy(x).to(pages.device) for x in np.divmod(named, pages.shape[1]))
        rows.append(_read(pages, page, slot, dim, cache_format))
        before += len(named)
    require(len({row.dtype for row in rows}) == 1, "cache and extra_cache differ in dtype")
    return torch.cat([bits(row) for row in rows]).view(rows[0].dtype)[:, None], arguments


def _pages(name: str, cache: Any, dim: int, cache_format: str) -> Tensor:
    """Check a cache's shape, and view it as [pages, page_size, width]."""
    require(isinstance(cache, Tensor), f"{name} must be a tensor, not {type(cache).__name__}")
    found = f"{name} is {cache.dtype} {list(cache.shape)}"
    one_head = cache.ndim == 3 or (cache.ndim == 4 and cache.shape[2] == 1)
    require(one_head, f"{found}; expected [pages, page_size, 1, width] or [pages, page_size, width]")
    if cache_format:
        form = packed_format(cache_format)
        require(form.mla_dims, f"{cache_format} is no format of MLA")
        assert form.mla_dims
        require(form.mla_dims[0] == dim, f"{cache_format} holds {form.mla_dims[0]} channels, but q has {dim}")
        size = form.token_bytes(dim, torch.bfloat16)
        require(
            (cache.element_size(), cache.shape[-1]) == (1, size),
            f"{found}; a token of {cache_format} has {size} bytes",
        )
    else:
        plain = cache.dtype in (torch.float16, torch.bfloat16, torch.float32, FP8) and cache.shape[-1] == dim
        require(plain, f"{found}, but q has {dim} channels; a packed cache needs cache_format")
    return cache.detach().flatten(2)


def _read(pages: Tensor, page: Tensor | slice, slot: Tensor | slice, dim: int, cache_format: str) -> Tensor:
    if not cache_format:
        return bits(pages)[page, slot].view(pages.dtype)
    form = packed_format(cache_format)
    blanks = form.blank_parts(dim)
    views = form.split_page(bits(pages), [part.nbytes for part in blanks])
    return form.unpack(
        *(
            view[page, slot].clone(memory_format=torch.contiguous_format).view(part.dtype)
            for view, part in zip(views, blanks, strict=True)
        )
    )


def unpacked(name: str, codes: Tensor, scales: Any, dim: int, cache_format: str) -> Tensor:
    """Check the sizes of a paged cache's codes [..., width] and scales, and return their float32 values."""
    form = packed_format(cache_format)
    require("paged" in form.kinds, f"{cache_format} is a format of MLA")
    require(isinstance(scales, Tensor), f"a cache in {cache_format} needs {name}_scales")
    parts = []
    for what, part, blank in zip(("cache", "scales"), (codes, scales), form.blank_parts(dim), strict=True):
        part = part[..., None] if part.ndim == codes.ndim - 1 else part
        same_type = part.dtype == blank.dtype or (part.dtype == torch.uint8 and blank.element_size() == 1)
        require(
            same_type and part.shape == (*codes.shape[:-1], len(blank)),
            f"{name}_{what} is {part.dtype} {list(part.shape)}; for {dim} channels, {cache_format} needs "
            f"{blank.dtype} {[*codes.shape[:-1], len(blank)]}",
        )
        parts.append(part.detach().view(blank.dtype))
    return form.unpack(*parts)


def channels_of(codes: Tensor, cache_format: str) -> int:
    """Return how many channels a paged format stores in rows of this width."""
    return codes.shape[-1] * 16 // len(packed_format(cache_format).blank_parts(16)[0]) if codes.ndim else 0


def unpacked_pages(name: str, cache: Any, dim: int, cache_format: str) -> Tensor:
    """Return the float32 values [pages, page_size, dim] of a packed MLA cache, after checking its size."""
    return _read(_pages(name, cache, dim, cache_format), slice(None), slice(None), dim, cache_format)


def with_one_scale(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Complete an MLA call's arguments: V is a part of K, so it has K's scale."""
    return {"v_scale": arguments.get("k_scale"), **arguments}


def formats_of(q: Tensor, k: Tensor) -> dict[str, bool]:
    """Return the arguments that a call's dtypes imply."""
    return {name: True for name, x in (("fp8_query", q), ("fp8_cache", k)) if x.dtype == FP8}


def without_unlisted(
    attention: Attention, qo_lens: Sequence[int], kv_lens: Sequence[int], k: Tensor, v: Tensor
) -> tuple[Tensor, Tensor]:
    """Return K and V with zeros for the keys that no top-k list names, whose slots may hold anything."""
    if not attention.gathers:
        return k, v
    first, named = offsets(kv_lens)[ragged(qo_lens)[0], None], np.zeros(len(k) + 1, bool)
    for own in attention.lists:
        named[np.where(own.valid >= 0, first + own.valid, -1)] = True
    keep = torch.from_numpy(named[:-1]).to(k.device)[:, None, None]
    return (bits(k) * keep).view(k.dtype), (bits(v) * keep).view(v.dtype)
