"""The memory of a paged cache: its pools, their views, and what fills the slots that no request owns."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from checksame.attention.formats.packed import PackedCache
from checksame.basics.hashing import hash_places, normals
from checksame.basics.tensors import DTYPES, FP8, FP8_MAX, bits, narrow_to
from checksame.problem.case import Case, Unused
from checksame.problem.pointer_pages import PointerPages

_PERIOD = 65521  # of the noise: a prime, so that it lines up with no page
FILLED_BELOW = 2**21  # elements


def fill_unused(flat: Tensor, unused: Unused) -> Tensor:
    """Fill a contiguous 1-D tensor with the case's pattern for unused memory."""
    pattern, words = _pattern(unused, flat.dtype, flat.device), bits(flat)
    laps, rest = divmod(flat.numel(), _PERIOD)
    if laps:
        whole, words = words.split_with_sizes((laps * _PERIOD, rest))
        whole.view(laps, _PERIOD).copy_(pattern)
    words.copy_(pattern[:rest])
    return flat


@lru_cache
def _pattern(unused: Unused, dtype: torch.dtype, device: torch.device) -> Tensor:
    noise = normals(torch.from_numpy(hash_places(0, "unused", np.arange(_PERIOD))), 1, 1).view(-1)
    if unused == "nan" or (unused == "inf" and dtype == FP8):  # e4m3 has no infinity
        values = torch.full_like(noise, math.nan)
    elif unused == "zeros":
        values = torch.zeros_like(noise)
    elif unused == "noise":
        values = noise
    else:
        large = FP8_MAX if dtype == FP8 else 2.0**15
        values = torch.full_like(noise, math.inf if unused == "inf" else large).copysign(noise)
    return bits(narrow_to(values, dtype)).to(device)


def allocate(case: Case, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return an uninitialised contiguous tensor. If the case is `unaligned`, it starts one element late."""
    if not case.unaligned:
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.empty(1 + math.prod(shape), dtype=dtype, device=device)[1:].view(*shape)


def cache_dtype(case: Case) -> torch.dtype:
    """Return the dtype of the first pool."""
    form = case.attention.cache
    if isinstance(form, PackedCache):
        return torch.uint8 if case.kind == "mla" else form.blank_parts(case.qk_dim)[0].dtype
    return form.dtype(DTYPES[case.dtype])


def page_shapes(case: Case) -> list[tuple[int, ...]]:
    """Return the shape of one layer's page, for each pool of K and V, or of their codes."""
    form, widths = case.attention.cache, [case.qk_dim, case.v_dim]
    if case.kind == "mla":
        if isinstance(form, PackedCache):
            return [(case.page_size, form.token_bytes(case.qk_dim, DTYPES[case.dtype]))]
        widths = [case.qk_dim] if case.pools == 1 else [case.v_dim, case.qk_dim - case.v_dim]
        return [(case.page_size, width) for width in widths]
    if isinstance(form, PackedCache):
        widths = [len(form.blank_parts(dim)[0]) for dim in widths]
    slots = (case.page_size, case.kv_heads) if case.layout == "NHD" else (case.kv_heads, case.page_size)
    return [(2, *slots, widths[0])] if case.pools == 1 else [(*slots, width) for width in widths]


def page_elements(case: Case) -> int:
    """Return the stride from page to page in the first pool."""
    form, size = case.attention.cache, math.prod(page_shapes(case)[0])
    if case.kind == "mla" and isinstance(form, PackedCache):
        size += -size % form.page_multiple
    return case.layers * size + case.page_padding


class Cache:
    """The pools of a cache, each [pages, layers, *page shape]. They start out holding the `unused` pattern.

    Of the pages below a high `first_page`, only the lowest are filled, since those are what a kernel reads
    through a padding entry or an overflowed offset.
    """

    pointer_pages: PointerPages | None = None

    def __init__(self, case: Case, pages: int, dtype: torch.dtype, device: torch.device) -> None:
        self.case = case
        self.memory: list[Tensor] = []  # [pages, elements], padding included
        self.pools: list[Tensor] = []
        for shape in page_shapes(case):
            size = case.layers * math.prod(shape)
            stride = size + case.page_padding
            flat = allocate(case, (pages * stride,), dtype, device)
            below = case.first_page * stride
            fill_unused(flat[below:] if below else flat, case.unused)
            if below:
                fill_unused(flat[: min(below, FILLED_BELOW)], case.unused)
            self.memory.append(memory := flat.view(pages, stride))
            self.pools.append((memory[:, :size] if stride > size else flat).view(pages, case.layers, *shape))

    def halves(self) -> tuple[Tensor, Tensor]:
        """Return views of the case's layer: K and V in its layout, or in MLA ckv and k_pe."""
        first = self.pools[0].select(1, self.case.layer)
        if self.case.pools == 2:
            return first, self.pools[-1].select(1, self.case.layer)
        if self.case.kind == "mla":
            return first[..., : self.case.v_dim], first[..., self.case.v_dim :]
        return first.select(1, 0), first.select(1, 1)

    def halves_by_slot(self) -> tuple[Tensor, Tensor]:
        """Return `halves` as views that are indexed by [page, slot], whatever the layout."""
        first, second = self.halves()
        return (
            (first.transpose(1, 2), second.transpose(1, 2)) if self.case.layout == "HND" else (first, second)
        )

    def further_parts(self) -> tuple[list[Tensor], list[Tensor]]:
        """Return what lies beside the codes of K and of V, such as scales, in the layout of `halves`."""
        return [], []

    def read(self, *index: Tensor | slice) -> tuple[Tensor, Tensor]:
        """Return K and V [..., kv_heads, dim] as `Tokens` holds them, at an index into [pages, slots]."""
        first, second = (bits(half)[index] for half in self.halves_by_slot())
        if self.case.kind == "mla":
            first, second = torch.cat([first, second], dim=-1).unsqueeze(-2), first.unsqueeze(-2)
        return first.view(self.pools[0].dtype), second.view(self.pools[0].dtype)

    def write(self, page: Tensor, slot: Tensor, k: Tensor, v: Tensor) -> None:
        """Store rows of K and V. Requests that share a page write the same bits to it, in any order."""
        rows = (v[:, 0], k[:, 0, self.case.v_dim :]) if self.case.kind == "mla" else (k, v)
        for half, values in zip(self.halves_by_slot(), rows, strict=True):
            bits(half)[page, slot] = bits(values)
