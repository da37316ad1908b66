"""A page table as a dump holds it. It uses NumPy only, and may be faulty: dumps come from broken runs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from checksame.dumps.tensors import Lazy

_SPELLINGS = {
    "indptr": r"(paged_)?(kv_)?indptr",
    "indices": r"(paged_)?(kv_)?(page_)?indices",
    "last_page_len": r"(paged_)?(kv_)?last_page_lens?",
    "block_table": r"(block|page)_tables?",
    "lengths": r"(kv|seq|context)_lens?|kv_len_arr|cache_seqlens",
}


class TableError(ValueError):
    """A page table contradicts itself, or does not fit its cache."""


def field_of(name: str) -> str | None:
    """Return which part of a page table a tensor of this name is, if any."""
    word = re.split(r"[./]", name)[-1].lower()
    return next((field for field, spelling in _SPELLINGS.items() if re.fullmatch(spelling, word)), None)


@dataclass(frozen=True)
class Pages:
    """A page table in CSR form: request r holds the pages `indices[indptr[r] : indptr[r + 1]]`."""

    indptr: np.ndarray
    indices: np.ndarray
    last_page_len: np.ndarray | None = None
    lengths: np.ndarray | None = None  # in place of last_page_len; a request may then hold spare pages
    ids: np.ndarray | None = None  # if only some pages of the pool were dumped: which, in ascending order

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> "Pages | None":
        """Build a table from values named as `field_of` names them. Return None if a part is missing."""
        csr = {"indptr", "indices"} <= fields.keys() and bool({"last_page_len", "lengths"} & fields.keys())
        if not csr and not {"block_table", "lengths"} <= fields.keys():
            return None
        flat = {name: _integers(value).reshape(-1) for name, value in fields.items() if name != "block_table"}
        if csr:
            last = flat.get("last_page_len")
            return cls(flat["indptr"], flat["indices"], last, flat["lengths"] if last is None else None)
        block_table = fields["block_table"]  # as a list, its rows may differ in length
        rows = block_table if isinstance(block_table, list) else np.atleast_2d(_integers(block_table))
        pages = [np.zeros(0, np.int64), *(_integers(row).reshape(-1) for row in rows)]
        return cls(np.cumsum([len(row) for row in pages]), np.concatenate(pages), lengths=flat["lengths"])

    def by_request(self) -> list[np.ndarray]:
        """Return each request's pages. Raises TableError if the table contradicts itself."""
        indptr = self.indptr
        counts = np.asarray(self.last_page_len if self.lengths is None else self.lengths)
        if not len(indptr) or indptr[0] < 0 or (np.diff(indptr) < 0).any() or indptr[-1] > len(self.indices):
            raise TableError("kv_indptr does not rise, or runs past kv_indices")
        if len(counts) != len(indptr) - 1:
            raise TableError(f"it has pages for {len(indptr) - 1} requests and lengths for {len(counts)}")
        return np.split(self.indices, indptr)[1:-1]

    def token_counts(self, page_size: int) -> np.ndarray:
        if self.lengths is not None:
            return self.lengths
        held, last = np.diff(self.indptr), np.asarray(self.last_page_len)
        if ((held > 0) & ((last < 0) | (last > page_size))).any():
            raise TableError(f"a last page length is not between 0 and the page size, {page_size}")
        return np.where(held > 0, (held - 1) * page_size + last, 0)

    def live_pages(self, page_count: int, page_size: int) -> list[np.ndarray]:
        """Return the pages that hold each request's tokens, checked against a cache of this size."""
        live = []
        for request, (pages, count) in enumerate(
            zip(self.by_request(), self.token_counts(page_size), strict=True)
        ):
            if not 0 <= count <= len(pages) * page_size:
                raise TableError(
                    f"request {request} has {count} tokens and {len(pages)} pages of {page_size}"
                )
            live.append(pages[: -(-count // page_size)])
            if ((live[-1] < 0) | (live[-1] >= page_count)).any():
                raise TableError(f"request {request} names a page outside the cache's {page_count}")
        return live


def _integers(value: Any) -> np.ndarray:
    if isinstance(value, Lazy):
        value = value.load().numbers()
    array = np.asarray(value.tolist() if hasattr(value, "is_cuda") else value)
    if array.size and array.dtype.kind not in "iu":
        raise TableError("it holds something other than integers")
    return array.astype(np.int64)
