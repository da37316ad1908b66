"""Checks a cache that holds whole MLA tokens in one tensor, in 16 bits or in a packed format."""

from typing import NamedTuple

import torch
from torch import Tensor

from checksame_kernels.families.topk import CACHE_FORMATS, TopkOperands
from checksame_kernels.runtime.arguments import CHUNK_BYTES, FP8, check_tensor, outer_strides
from checksame_kernels.runtime.params import Pool

_BYTE_DTYPES = (torch.uint8, torch.int8, FP8)


class TokenPool(NamedTuple):
    """The layout of a checked MLA token cache. Each pool's `data` is an offset from the cache's address."""

    rows: Pool
    scales: Pool
    page_size: int
    slots: int


def token_pool(name: str, cache: Tensor, operands: TopkOperands, device: torch.device) -> TokenPool:
    """Checks `[pages, page_size, width]`, which may have an axis of 1 for the KV head before its last."""
    layout = CACHE_FORMATS.get(operands.cache_format or "")
    head = {"kv_heads": 1} if getattr(cache, "ndim", 0) == 4 else {}
    width = {f"bytes of {operands.cache_format}": layout.token_bytes} if layout else {"dim": operands.dim}
    axes = {"pages": None, "page_size": None, **head, **width}
    check_tensor(name, cache, axes, _BYTE_DTYPES if layout else [operands.dtype], device)
    pages, page_size = cache.shape[:2]
    if pages * page_size >= 2**31:
        raise ValueError(f"{name} has {pages * page_size} slots, more than an int32 list can name")

    if not (layout and layout.apart_bytes):
        page_stride, slot_stride = outer_strides(name, cache)[:2]
        return TokenPool(Pool(0, page_stride, slot_stride), Pool(), max(page_size, 1), pages * page_size)
    if cache.numel() and not cache[0].is_contiguous():
        raise ValueError(f"{name} has strides {cache.stride()}; a page of {operands.cache_format} is dense")
    page_stride, row_bytes = cache.stride(0) * (pages > 1), layout.token_bytes - layout.apart_bytes
    if cache.numel() and (page_stride % CHUNK_BYTES or cache.data_ptr() % CHUNK_BYTES):
        raise ValueError(
            f"{name} has strides {cache.stride()} and offset {cache.storage_offset()}; "
            f"each page must begin at a multiple of {CHUNK_BYTES} bytes"
        )
    scales = Pool(page_size * row_bytes, page_stride, layout.apart_bytes)
    return TokenPool(Pool(0, page_stride, row_bytes), scales, max(page_size, 1), pages * page_size)
