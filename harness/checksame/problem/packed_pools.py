"""The memory of a packed cache, whose tokens hold codes and scales.

Paged attention has a pool for each part of K and of V. MLA has one pool of bytes, which the format divides.
"""

import math
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from checksame.attention.formats.packed import PackedCache, Parts
from checksame.basics.hashing import hash_places, normals
from checksame.basics.tensors import bits
from checksame.problem.cache import FILLED_BELOW, Cache, cache_dtype, page_elements, page_shapes
from checksame.problem.case import Case

_PERIOD = 61  # tokens of noise: a prime, so that it lines up with no page
_LARGE = 2.0**15


def new_cache(case: Case, pages: int, device: torch.device) -> Cache:
    """Allocate the cache for a case's format."""
    packed = isinstance(case.attention.cache, PackedCache)
    return PackedPools(case, pages, device) if packed else Cache(case, pages, cache_dtype(case), device)


@lru_cache(maxsize=64)  # not for a user's format, which equals any other of its name
def _packed_noise(form: PackedCache, dim: int, unused: str, device: torch.device) -> Parts:
    noise = normals(torch.from_numpy(hash_places(0, "unused", np.arange(_PERIOD))), 1, dim)[:, 0]
    return form.pack((noise if unused == "noise" else noise.sign() * _LARGE).to(device))


class PackedPools(Cache):
    """The cache of a packed (quantised) format.

    `memory` and `pools` hold the codes of K and V first, and then any other parts, such as scales.
    """

    def __init__(self, case: Case, pages: int, device: torch.device) -> None:
        assert isinstance(case.attention.cache, PackedCache)
        self.case, self._format, self.memory, self.pools = case, case.attention.cache, [], []
        self._dims = (case.qk_dim,) if case.kind == "mla" else (case.qk_dim, case.v_dim)
        self._blanks = [self._format.blank_parts(dim) for dim in self._dims]
        if case.kind == "mla":
            self._add_pool(
                pages, page_shapes(case)[0], torch.uint8, device, page_elements(case) - case.page_padding
            )
            self._parts = [self._split_bytes()]
        else:
            slots = page_shapes(case)[0][:-1]
            for part in (part for same_part in zip(*self._blanks, strict=True) for part in same_part):
                shape = (*slots, len(part))
                self._add_pool(pages, shape, part.dtype, device, case.layers * math.prod(shape))
            by_slot = [pool.transpose(2, 3) if case.layout == "HND" else pool for pool in self.pools]
            self._parts = [by_slot[0::2], by_slot[1::2]]  # each [pages, layers, page_size, kv_heads, width]
        low = min(case.first_page, -(-FILLED_BELOW // self.memory[0].shape[1]))
        if low:
            self._fill_unused(slice(low))
        self._fill_unused(slice(case.first_page, None))

    def _add_pool(
        self, pages: int, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, size: int
    ) -> None:
        """Allocate a pool with `size` elements per page, over all layers. Only pools of codes get padding."""
        padding = self.case.page_padding * (len(self.pools) < len(self._dims))
        self.memory.append(torch.empty(pages, size + padding, dtype=dtype, device=device))
        by_layer = self.memory[-1][:, :size].unflatten(1, (self.case.layers, -1))
        self.pools.append(by_layer[..., : math.prod(shape)].unflatten(2, shape))

    def _split_bytes(self) -> list[Tensor]:
        sizes = [part.nbytes for part in self._blanks[0]]
        return [view.unsqueeze(-2) for view in self._format.split_page(self.pools[0], sizes)]

    def _fill_unused(self, pages: slice) -> None:
        """Fill these pages with the case's `unused` pattern.

        For "nan" and "inf" every byte is 0xFF, which is NaN in every float format and in a scale byte.
        """
        unused = self.case.unused
        for memory in self.memory:
            memory[pages].view(torch.uint8).fill_(0xFF if unused in ("nan", "inf") else 0)
        for dim, views in zip(self._dims, self._parts, strict=True) if unused in ("noise", "large") else ():
            places = views[0][pages].shape[:-1]
            token = torch.arange(math.prod(places), device=views[0].device).view(places) % _PERIOD
            packed = _packed_noise.__wrapped__ if self._format.from_backend else _packed_noise
            for view, part in _as_stored(views, packed(self._format, dim, unused, token.device)):
                view[pages] = part[token]

    def halves(self) -> tuple[Tensor, Tensor]:
        if self.case.kind == "mla":
            raise AttributeError(f"a cache in {self._format.name} has no ckv and k_pe; k_cache has its bytes")
        return self.pools[0][:, self.case.layer], self.pools[1][:, self.case.layer]

    def further_parts(self) -> tuple[list[Tensor], list[Tensor]]:
        if self.case.kind == "mla":
            return [], []
        own = [pool[:, self.case.layer] for pool in self.pools[2:]]
        return own[0::2], own[1::2]

    def write(self, page: Tensor, slot: Tensor, k: Tensor, v: Tensor) -> None:
        for values, views in zip((k, v), self._parts, strict=False):
            for view, part in _as_stored(views, self._format.pack(values.view(torch.float32))):
                view[:, self.case.layer][page, slot] = part

    def read(self, *index: Tensor | slice) -> tuple[Tensor, Tensor]:
        halves = []
        for views, blanks in zip(self._parts, self._blanks, strict=True):
            stored = (
                bits(view)[:, self.case.layer][index].clone(memory_format=torch.contiguous_format)
                for view in views
            )
            halves.append(
                self._format.unpack(*(x.view(b.dtype) for x, b in zip(stored, blanks, strict=True)))
            )
        return halves[0], halves[-1][..., : self.case.v_dim]


def _as_stored(views: list[Tensor], parts: tuple[Tensor, ...]) -> Iterator[tuple[Tensor, Tensor]]:
    """Pair each view of the cache with its part, both as integers of one width."""
    for view, part in zip(views, parts, strict=True):
        yield bits(view), part.clone(memory_format=torch.contiguous_format).view(bits(view).dtype)
