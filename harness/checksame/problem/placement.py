"""Where the pages of a case lie in the pool: its page table, as host arrays."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from checksame.basics.hashing import hash_places
from checksame.basics.tensors import counting, offsets, ragged
from checksame.problem.case import Case


@dataclass(frozen=True)
class Placement:
    pool_pages: int  # the last one is never used
    qo_indptr: np.ndarray
    kv_indptr: np.ndarray
    kv_indices: np.ndarray
    kv_last_page_len: np.ndarray  # 0 for a request without keys
    kv_lens: np.ndarray
    block_table: np.ndarray  # [requests, most pages], padded with the unused last page
    key_page: np.ndarray  # [keys]
    key_slot: np.ndarray  # [keys]
    batch_indices: np.ndarray  # [queries]
    positions: np.ndarray  # [queries]; negative for queries that come before the first key

    def copy(self) -> "Placement":
        arrays = {name: x.copy() for name, x in vars(self).items() if isinstance(x, np.ndarray)}
        return Placement(self.pool_pages, **arrays)

    def new_keys(self) -> np.ndarray:
        """Return for each query the index of its own token among all keys, or -1 if it has none."""
        return np.where(self.positions >= 0, offsets(self.kv_lens)[self.batch_indices] + self.positions, -1)


@lru_cache(maxsize=2)
def place(case: Case) -> Placement:
    kv_indptr = offsets(-(-np.array(case.kv_lens) // case.page_size))
    holders = _first_holders(case, kv_indptr)
    is_first = holders == np.arange(len(holders))
    return place_at(case, (is_first.cumsum() - 1)[holders], int(is_first.sum()))


def place_at(case: Case, entry: np.ndarray, pages: int) -> Placement:
    """Build a page table from `entry`, which gives each table entry a logical page in range(`pages`).

    The case's page order, gap and first page turn those into physical page ids.
    """
    kv_lens, qo_lens = np.array(case.kv_lens), np.array(case.qo_lens)
    counts = -(-kv_lens // case.page_size)
    kv_indptr = offsets(counts)
    kv_indices = case.first_page + _order(case, pages)[entry] * (1 + case.page_gap)
    pool_pages = case.first_page + pages * (1 + case.page_gap) + 1

    block_table = np.full((len(counts), max(1, counts.max())), pool_pages - 1)
    block_table[np.arange(block_table.shape[1]) < counts[:, None]] = kv_indices
    last_page_len = np.where(kv_lens > 0, (kv_lens - 1) % case.page_size + 1, 0)
    filled = np.full(len(kv_indices), case.page_size)  # keys on each page
    filled[kv_indptr[1:][counts > 0] - 1] = last_page_len[counts > 0]
    batch_indices, row = ragged(case.qo_lens)
    return Placement(
        pool_pages=pool_pages,
        qo_indptr=offsets(qo_lens),
        kv_indptr=kv_indptr,
        kv_indices=kv_indices,
        kv_last_page_len=last_page_len,
        kv_lens=kv_lens,
        block_table=block_table,
        key_page=kv_indices.repeat(filled),
        key_slot=counting(filled),
        batch_indices=batch_indices,
        positions=(kv_lens - qo_lens)[batch_indices] + row,
    )


def freed_keys(case: Case) -> np.ndarray:
    """Return the indices of the keys on pages that a server with a sliding window has freed."""
    if not case.freed_pages:
        return np.empty(0, np.int64)
    request, position = ragged(case.kv_lens)
    first_seen = case.attention.first_kept_keys(case.shape)
    return np.flatnonzero(position < (first_seen // case.page_size * case.page_size)[request])


def shares_pages(case: Case) -> bool:
    if not any(request.prefix >= case.page_size for request in case.requests):
        return False
    holders = _first_holders(case, offsets(-(-np.array(case.kv_lens) // case.page_size)))
    return bool((holders != np.arange(len(holders))).any())


def _first_holders(case: Case, kv_indptr: np.ndarray) -> np.ndarray:
    """Return for each entry of the page table the first entry that names the same page.

    Only whole pages of cached context are shared, as in a server: a request writes to the rest.
    """
    holder = np.arange(kv_indptr[-1])
    if case.values_follow_length:
        return holder
    owners = {r.prefix_id for r in case.requests if r.prefix}
    unseen_owners = set(owners)
    first: dict[tuple[int, int], int] = {}
    size = case.page_size
    for r, start in zip(case.requests, kv_indptr.tolist(), strict=False):
        cached = r.keys - r.queries
        spans = [(r.prefix_id, range(min(r.prefix, cached) // size))]
        if r.id in unseen_owners:  # an owner's twins keep pages of their own
            unseen_owners.remove(r.id)
            spans.append((r.id, range(-(-r.prefix // size), cached // size)))
        for stream, pages in spans:
            for page in pages:
                holder[start + page] = first.setdefault((stream, page), start + page)
    return holder


@lru_cache(maxsize=1)
def _shuffled(seed: int, pages: int) -> np.ndarray:
    """Order the pages by their hashes. This is a stable argsort, and several times as fast."""
    ascending = np.arange(pages)
    return np.sort(hash_places(seed, "pages", ascending).astype(np.int64) << 32 | ascending) & (2**32 - 1)


def _order(case: Case, pages: int) -> np.ndarray:
    ascending = np.arange(pages)
    if case.page_order == "shuffled":
        return _shuffled(case.seed, pages)
    if case.page_order == "swapped":  # consecutive at a glance: both ends are in place
        middle = pages // 2
        ascending[middle - 1 : middle + 1] = ascending[middle - 1 : middle + 1][::-1].copy()
    return ascending[::-1] if case.page_order == "reversed" else ascending
