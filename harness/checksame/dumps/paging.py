"""Puts paged caches in logical token order, by a page table that was dumped beside them or given."""

import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from checksame.dumps import names
from checksame.dumps.entries import Paged
from checksame.dumps.formats import DAMAGE, cause_of, read_file
from checksame.dumps.tensors import PIECE, Lazy, Tensor, scratch
from checksame.errors import ChecksameError

_SPELLINGS = {
    "indptr": r"(paged_)?(kv_)?indptr",
    "indices": r"(paged_)?(kv_)?(page_)?indices",
    "last_page_len": r"(paged_)?(kv_)?last_page_lens?",
    "block_table": r"(block|page)_tables?",
    "lengths": r"(kv|seq|context)_lens?|kv_len_arr|cache_seqlens",
}
_FIELDS = "kv_indptr, kv_indices and kv_last_page_len (or kv_lens), or block_table and kv_lens"


class TableError(ValueError):
    """A page table does not fit itself or its cache."""


def field_of(name: str) -> str | None:
    """Which part of a page table a tensor of this name is."""
    word = names.last_word(name)
    return next((field for field, spelling in _SPELLINGS.items() if re.fullmatch(spelling, word)), None)


@dataclass(frozen=True)
class Table:
    pages: list[np.ndarray]  # of each request; a block table's rows may run on past the request's end
    lengths: np.ndarray | None
    last_page_len: np.ndarray | None

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> "Table | None":
        """None where the fields make no whole table."""
        ragged = {"indptr", "indices"} <= fields.keys() and bool({"last_page_len", "lengths"} & fields.keys())
        if not ragged and not {"block_table", "lengths"} <= fields.keys():
            return None
        flat = {name: _integers(value).reshape(-1) for name, value in fields.items() if name != "block_table"}
        if ragged:
            indptr = flat["indptr"]
            if (
                not len(indptr)
                or indptr[0] < 0
                or (np.diff(indptr) < 0).any()
                or indptr[-1] > len(flat["indices"])
            ):
                raise TableError("kv_indptr does not rise, or runs past kv_indices")
            pages = np.split(flat["indices"], indptr)[1:-1]
        else:
            rows = fields["block_table"]
            pages = [_integers(row).reshape(-1) for row in (rows if isinstance(rows, list) else _rows(rows))]
        last = flat.get("last_page_len") if ragged else None
        if len(counts := flat["lengths"] if last is None else last) != len(pages):
            raise TableError(f"it has pages for {len(pages)} requests and lengths for {len(counts)}")
        return cls(pages, counts if last is None else None, last)

    def token_counts(self, page_size: int) -> np.ndarray:
        if self.lengths is not None:
            return self.lengths
        held = np.array([len(pages) for pages in self.pages], np.int64)
        last = np.asarray(self.last_page_len)
        if ((held > 0) & ((last < 0) | (last > page_size))).any():
            raise TableError(f"a last page length is not between 0 and the page size, {page_size}")
        return np.where(held > 0, (held - 1) * page_size + last, 0)

    def live_pages(self, page_count: int, page_size: int) -> list[np.ndarray]:
        live = []
        for request, (pages, count) in enumerate(zip(self.pages, self.token_counts(page_size), strict=True)):
            if not 0 <= count <= len(pages) * page_size:
                raise TableError(
                    f"request {request} has {count} tokens and {len(pages)} pages of {page_size}"
                )
            live.append(pages[: -(-count // page_size)])
            if ((live[-1] < 0) | (live[-1] >= page_count)).any():
                raise TableError(f"request {request} names a page outside the cache's {page_count}")
        return live


def given_table(source: Any) -> Table:
    """From a mapping, a JSON file or a tensor file."""
    where = "the page table" if isinstance(source, Mapping) else f"the page table {os.fspath(source)}"
    try:
        if not isinstance(source, Mapping) and os.fspath(source).lower().endswith(".json"):
            with open(source, "rb") as file:
                source = json.loads(file.read())
        elif not isinstance(source, Mapping):
            source = read_file(os.fspath(source))
        fields = source.items() if isinstance(source, Mapping) else ()
        table = Table.of({field: value for name, value in fields if (field := field_of(name))})
    except DAMAGE as error:
        raise ChecksameError(
            f"{where}: {error if isinstance(error, TableError) else cause_of(error)}"
        ) from error
    if table is None:
        raise ChecksameError(f"{where} needs {_FIELDS}")
    return table


def logical(cache: Lazy, table: Table, layout: str) -> tuple[Lazy, Paged, np.ndarray]:
    """The live tokens of all requests, [tokens, ...]; how to find them again; and each request's count."""
    axes = _page_and_slot_first(cache.shape, layout)
    page_count, page_size, *inner = (cache.shape[axis] for axis in axes)
    if not page_size:
        raise TableError("the cache's pages are empty")
    pages, counts = table.live_pages(page_count, page_size), table.token_counts(page_size)
    starts = np.concatenate([[0], np.cumsum(counts)])

    def live_slots() -> np.ndarray:
        slots = [(held[:, None] * page_size + np.arange(page_size)).reshape(-1) for held in pages]
        return np.concatenate([np.zeros(0, np.int64), *(s[:n] for s, n in zip(slots, counts, strict=True))])

    def gather(slots: np.ndarray) -> np.ndarray:
        pool = cache.read().transpose(axes)
        result = scratch((len(slots), *inner), pool.dtype)
        stride = max(PIECE // max(math.prod(inner), 1), 1)
        for at in range(0, len(slots), stride):
            result[at : at + stride] = pool[np.divmod(slots[at : at + stride], page_size)]
        return result

    def locate(token: int) -> dict[str, int]:
        request = int(np.searchsorted(starts, token, side="right")) - 1
        token -= int(starts[request])
        page = int(pages[request][token // page_size])
        return {"request": request, "token": token, "page": page, "slot": token % page_size}

    def unused() -> tuple[Tensor, np.ndarray]:
        free = np.ones(page_count * page_size, bool)
        free[live_slots()] = False
        return Tensor(cache.read().transpose(axes), cache.dtype), free.reshape(page_count, page_size)

    tensor = replace(cache, shape=(int(starts[-1]), *inner), read=lambda: gather(live_slots()))
    return tensor, Paged(locate, unused), counts


def _page_and_slot_first(shape: tuple[int, ...], layout: str) -> list[int]:
    """Caches are [pages, slots, dim], [pages, slots, heads, dim], or that with K and V on axis 1 or 0."""
    if not 3 <= len(shape) <= 5 or (len(shape) == 5 and 2 not in shape[:2]):
        raise TableError(f"{list(shape)} is not the shape of a paged cache")
    page = 1 if len(shape) == 5 and shape[1] != 2 else 0
    slot = 1 if len(shape) == 3 else len(shape) - (2 if layout == "HND" else 3)
    return [page, slot, *(axis for axis in range(len(shape)) if axis not in (page, slot))]


def _rows(table: Any) -> np.ndarray:
    return np.atleast_2d(_integers(table))


def _integers(value: Any) -> np.ndarray:
    if isinstance(value, Lazy):
        value = value.load().numbers()
    array = np.asarray(value.tolist() if hasattr(value, "is_cuda") else value)
    if array.size and array.dtype.kind not in "iu":
        raise TableError("it holds something other than integers")
    return array.astype(np.int64)
