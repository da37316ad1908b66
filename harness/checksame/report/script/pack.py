"""Saves a batch and its expected result in the form that `runtime.load` reads.

It saves every public attribute that it finds, so a new option needs no code here.
"""

import io
import lzma
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from checksame.problem import Batch
from checksame.problem.cache import FILLED_BELOW
from checksame.problem.memory import no_copy_of_the_pool

MAX_BYTES = 2**27  # of the inputs, before compression
_DEPTH = 3  # of nested dataclasses: their properties can make new ones without end
# A large dictionary finds the copies (`unpaged()`, `k_new`) and the period of the noise in unused slots.
_COMPRESSION = [{"id": lzma.FILTER_LZMA2, "preset": 0, "dict_size": 2**24}]

_Node = tuple[Any, ...]  # a kind, then its items


class _Unsaved(Exception):
    """The value cannot go into the file."""


def pack(batch: Batch, **more: Any) -> bytes:
    """Return a file that loads as an object with `batch`, and `more` as further attributes."""
    packer = _Packer(batch)
    nodes = {"batch": ("object", *packer.batch()), **{name: packer.node(x) for name, x in more.items()}}
    saved = {"root": ("object", *nodes.items()), "sizes": packer.sizes, "parts": packer.parts}
    torch.save(saved, file := io.BytesIO())
    return lzma.compress(file.getbuffer(), filters=_COMPRESSION)


class _Packer:
    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self.sizes: list[int] = []  # of each allocation, in bytes
        self.parts: list[tuple[int, int, Tensor]] = []  # an allocation, an offset, and the bytes there
        self._seen: dict[tuple[int, int], tuple[int, Tensor]] = {}  # holds the tensor, to keep its address
        # By a pool's address, the bytes that were never written: those between the low and the used pages.
        self._gaps = {
            pool.untyped_storage().data_ptr(): (
                FILLED_BELOW * pool.itemsize,
                pool[: batch.case.first_page].nbytes,
            )
            for pool in batch.cache_memory()
            if batch.case.first_page
        }

    def batch(self) -> Iterator[tuple[str, _Node]]:
        batch, case = self._batch, self._batch.case
        with no_copy_of_the_pool(case, batch.device):
            nodes = dict(self._attributes(batch, depth=0))
        if batch.pages:
            nodes["page_pointers"] = (
                "addresses",
                *(self.node(batch.pages[i]) for i in batch.host.kv_indices),
            )
        nodes["unpaged"] = ("method", self.node(batch.unpaged()))
        heads = range(case.q_heads if case.mask_mod else 1)  # only a user's mask can differ by head
        if len(heads) * sum(r.queries * r.keys for r in case.requests) <= MAX_BYTES:
            masks = (torch.stack([batch.mask(i, head) for head in heads]) for i in range(len(case.requests)))
            nodes["mask"] = ("masks", *map(self.node, masks))
        yield from nodes.items()

    def _attributes(self, value: Any, depth: int) -> Iterator[tuple[str, _Node]]:
        """Yield the public attributes. Properties come last, because `k_new` writes to memory."""
        for name in dict.fromkeys([*vars(value), *dir(value)]):
            # A property raises where it does not apply, such as `ckv` outside MLA.
            with suppress(_Unsaved, AttributeError, LookupError, RuntimeError, ValueError):
                if not name.startswith("_"):
                    yield name, self.node(getattr(value, name), depth + 1)

    def node(self, value: Any, depth: int = 0) -> _Node:
        if isinstance(value, Tensor):
            layout = (tuple(value.shape), value.stride(), value.storage_offset())
            return ("tensor", self._allocation(value), value.dtype, *layout)
        if isinstance(value, np.ndarray):
            return ("array", torch.tensor(value))
        if isinstance(value, torch.device):
            return ("device",)
        if value is None or type(value) in (bool, int, float, str, torch.dtype):
            return ("plain", value)
        if isinstance(value, tuple | list | frozenset):
            items = sorted(value) if isinstance(value, frozenset) else value
            return ("tuple", *(self.node(item, depth) for item in items))
        if (is_dataclass(value) or isinstance(value, SimpleNamespace)) and depth < _DEPTH:
            return ("object", *self._attributes(value, depth))
        raise _Unsaved

    def _allocation(self, tensor: Tensor) -> int:
        """Save the memory that the tensor views, unless it is saved already and unchanged since."""
        storage = tensor.untyped_storage()
        if (key := (storage.data_ptr(), tensor._version)) not in self._seen:
            whole = torch.empty(0, dtype=torch.uint8).set_(storage)
            pool_sized = tensor.shape[:1] == (self._batch.host.pool_pages,) and len(whole) > FILLED_BELOW
            if self._gaps and pool_sized and storage.data_ptr() not in self._gaps:
                raise _Unsaved  # a copy of a pool, which would carry its unwritten memory
            start, end = self._gaps.get(storage.data_ptr(), (0, 0))
            index, start = len(self.sizes), min(start, end)
            self.parts += [(index, 0, whole[:start].clone()), (index, end, whole[end:].clone())]
            self.sizes.append(len(whole))
            self._seen[key] = (index, tensor)
        return self._seen[key][0]
