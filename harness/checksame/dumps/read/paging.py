"""Puts paged caches in logical token order, by a page table that was dumped beside them or given."""

import json
import math
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from checksame.dumps.entries import Paged
from checksame.dumps.page_table import Pages, TableError, field_of
from checksame.dumps.read.formats import DAMAGE, cause_of, read_file
from checksame.dumps.tensors import PIECE, Lazy, Tensor, scratch
from checksame.errors import ChecksameError

_FIELDS = "kv_indptr, kv_indices and kv_last_page_len (or kv_lens), or block_table and kv_lens"


def given_table(source: Any) -> Pages:
    """Load and validate the user's page table, from a mapping, a JSON file or a tensor file."""
    where = "the page table" if isinstance(source, Mapping) else f"the page table {os.fspath(source)}"
    try:
        if not isinstance(source, Mapping) and os.fspath(source).lower().endswith(".json"):
            with open(source, "rb") as file:
                source = json.loads(file.read())
        elif not isinstance(source, Mapping):
            source = read_file(os.fspath(source))
        fields = source.items() if isinstance(source, Mapping) else ()
        table = Pages.of({field: value for name, value in fields if (field := field_of(name))})
        if table:
            table.by_request()
    except DAMAGE as error:
        raise ChecksameError(
            f"{where}: {error if isinstance(error, TableError) else cause_of(error)}"
        ) from error
    if table is None:
        raise ChecksameError(f"{where} needs {_FIELDS}")
    return table


def logical(cache: Lazy, table: Pages, layout: str) -> tuple[Lazy, Paged, np.ndarray]:
    """Gather a paged cache's live tokens in logical order.

    Return them as [tokens, ...], a `Paged` that finds each one's page and slot, and each request's token
    count.
    """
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
    """Return the order of axes that puts a paged cache's page and slot axes first.

    Caches are [pages, slots, dim], [pages, slots, heads, dim], or that with K and V on axis 1 or 0.
    """
    if not 3 <= len(shape) <= 5 or (len(shape) == 5 and 2 not in shape[:2]):
        raise TableError(f"{list(shape)} is not the shape of a paged cache")
    page = 1 if len(shape) == 5 and shape[1] != 2 else 0
    slot = 1 if len(shape) == 3 else len(shape) - (2 if layout == "HND" else 3)
    return [page, slot, *(axis for axis in range(len(shape)) if axis not in (page, slot))]
