"""Copies a page table to the host and checks it. Each error names the request and the fault."""

import ctypes
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from checksame_kernels.errors import PageTableError
from checksame_kernels.planning.page_table import PageTable
from checksame_kernels.planning.structs import MAX_KEYS
from checksame_kernels.runtime.arguments import CHUNK_BYTES, check_count

PINNED_LEAD = 16_384  # words before a page list in pinned memory, for the parts of a plan that precede it
_NO_BYTES = ctypes.c_char * 0
_ARRAYS = ("qo_indptr", "kv_indptr", "kv_last_page_len", "kv_indices")


class HostTable(NamedTuple):
    """A page table that has passed the checks. `pages` has only the entries that requests own."""

    qo_indptr: NDArray[np.int32]
    kv_indptr: NDArray[np.int32]
    kv_lens: NDArray[np.int32]
    pages: NDArray[np.int32] | NDArray[np.int64]
    page_size: int
    max_queries: int
    max_page: int
    tokens: int
    addresses: tuple[int, int, int]  # of the first three arrays
    pinned: Tensor | None = None  # if `pages` lies in pinned memory: that, from PINNED_LEAD words before

    @property
    def by_address(self) -> bool:
        return self.pages.itemsize == 8

    def check_pool(self, pool_pages: int) -> None:
        if not self.by_address and self.max_page >= pool_pages:
            self.refuse_pages(self.pages >= pool_pages, f"is outside the pool of {pool_pages} pages")

    def refuse_pages(self, faulty: NDArray[np.bool_], fault: str) -> None:
        for entry in np.flatnonzero(faulty)[:1]:
            request = np.searchsorted(self.kv_indptr, entry, side="right") - 1
            raise PageTableError(f"request {request}: kv_indices[{entry}] = {self.pages[entry]} {fault}")

    def appended_slots(self) -> NDArray[np.int64]:
        """Returns `[tokens, 2]`: the page and slot of each new token. These are its request's last ones."""
        queries = np.diff(self.qo_indptr)
        _refuse(
            queries > self.kv_lens, lambda i: f"appends {queries[i]} tokens to a length of {self.kv_lens[i]}"
        )
        requests = np.repeat(np.arange(len(queries)), queries)
        positions = np.arange(self.tokens) + (self.kv_lens - self.qo_indptr[1:])[requests]
        pages = self.pages[self.kv_indptr[requests] + positions // self.page_size].astype(np.int64)
        slots = positions % self.page_size

        order = np.lexsort((slots, pages))
        for clash in np.flatnonzero((np.diff(pages[order]) == 0) & (np.diff(slots[order]) == 0))[:1]:
            first, second = order[clash : clash + 2]
            raise PageTableError(
                f"request {requests[first]} (position {positions[first]}) and request {requests[second]} "
                f"(position {positions[second]}) both append to slot {slots[first]} of page {pages[first]}"
            )
        return np.stack([pages, slots], axis=1)

    def overwrite(self, window_left: int) -> str | None:
        """Describes the first new token that would overwrite a key in use, or returns None.

        Two requests that hold a slot at the same position share a prefix, which is no fault.
        """
        size, queries = self.page_size, np.diff(self.qo_indptr)
        request = np.repeat(np.arange(len(queries)), np.diff(self.kv_indptr))  # for each entry of `pages`
        origin = (np.arange(len(request)) - self.kv_indptr[request]) * size
        end, first_new = self.kv_lens[request] - origin, (self.kv_lens - queries)[request] - origin  # slots
        first_used = first_new - window_left if window_left >= 0 else np.zeros_like(end)
        written = np.flatnonzero(first_new < np.minimum(end, size))

        order = np.argsort(self.pages, kind="stable")
        spans = (np.searchsorted(self.pages[order], self.pages[written], side) for side in ("left", "right"))
        for entry, low, high in zip(written, *spans, strict=True):
            for other in order[low:high] if high - low > 1 else ():
                slot = max(first_new[entry], first_used[other], 0)
                if origin[other] != origin[entry] and slot < min(end[entry], end[other], size):
                    return (
                        f"request {request[entry]} (position {origin[entry] + slot}) appends to slot {slot} "
                        f"of page {self.pages[entry]}, which holds position {origin[other] + slot} of "
                        f"request {request[other]}: was its page never allocated?"
                    )
        return None


def address_of(array: NDArray[np.int32]) -> int:
    """Returns `array.ctypes.data`, several times quicker."""
    return ctypes.addressof(_NO_BYTES.from_buffer(array.data))


def validate(
    table: PageTable,
    pool_pages: int | None = None,
    appending: bool = False,
    kv_lens: Tensor | Sequence[int] | None = None,
    window_left: int | None = None,
) -> None:
    """Raises PageTableError for the first fault.

    `appending` also checks the slots that the new tokens would be written to. `kv_lens` are lengths kept
    elsewhere, which must agree with the table. A new token may overwrite another key only if that key has
    left the sliding window (`window_left`; -1 for none). Without `window_left`, an overwrite only warns.
    """
    host = to_host(table)
    if pool_pages is not None:
        host.check_pool(pool_pages)
    if kv_lens is not None:
        _check_lengths(host, torch.as_tensor(kv_lens))
    if appending:
        host.appended_slots()
        if window_left is not None:
            check_count("window_left", window_left, least=-1)
            if fault := host.overwrite(window_left):
                raise PageTableError(fault)
        elif fault := host.overwrite(-1):
            advice = (
                "Give window_left: -1 makes this an error, and a window allows it for keys that it has left"
            )
            warnings.warn(f"{fault} {advice}", stacklevel=2)


def slot_mapping(table: PageTable, pool_pages: int | None = None) -> Tensor:
    """Returns the slot of each row of q for `append_kv_slots`: int64 `[tokens]`, on the host.

    It checks the table as `append_kv` does, but once for all layers.
    """
    host = to_host(table)
    if host.by_address:
        raise PageTableError("kv_indices holds int64 addresses; only the slots of a pool have numbers")
    if pool_pages is not None:
        host.check_pool(pool_pages)
    pages, offsets = host.appended_slots().T
    return torch.from_numpy(pages * host.page_size + offsets)


def to_host(table: PageTable) -> HostTable:
    qo_indptr, kv_indptr, last_page_len, entries = _fetch(table)
    queries, pages = _counts("qo_indptr", qo_indptr), _counts("kv_indptr", kv_indptr)
    size = table.page_size
    _refuse(
        (last_page_len < np.minimum(pages, 1)) | (last_page_len > size),
        lambda i: (
            f"has a last page length of {last_page_len[i]}; expected 1 to {size}, "
            "as (length - 1) % page_size + 1"
        ),
    )
    if kv_indptr[-1] > len(entries):
        ends = kv_indptr[1:]
        _refuse(ends > len(entries), lambda i: f"ends at kv_indptr {ends[i]}, past {len(entries)} kv_indices")
    kv_lens = np.where(pages > 0, (pages - 1) * size + last_page_len, 0)
    _refuse(kv_lens > MAX_KEYS, lambda i: f"has {kv_lens[i]} keys; the limit is {MAX_KEYS}")

    owned = entries[: kv_indptr[-1]]
    maxima = int(queries.max(initial=0)), int(owned.max(initial=-1))
    lengths = kv_lens.astype(np.int32)
    addresses = (address_of(qo_indptr), address_of(kv_indptr), address_of(lengths))
    host = HostTable(qo_indptr, kv_indptr, lengths, owned, size, *maxima, int(qo_indptr[-1]), addresses)
    if host.by_address:
        # No allocation lies in the first 64 KB, but page indices of the wrong dtype do.
        fault = f"is no page address aligned to {CHUNK_BYTES} bytes (page indices must have the dtype int32)"
        host.refuse_pages((owned < 2**16) | (owned % CHUNK_BYTES != 0), fault)
    elif owned.min(initial=0) < 0:
        host.refuse_pages(owned < 0, "is outside the pool")
    return host


def _fetch(table: PageTable) -> list[NDArray[np.int32]]:
    """Copies the table's arrays to the host, in one transfer where possible."""
    if not isinstance(table, PageTable):
        raise PageTableError(f"table is a {type(table).__name__}; expected a PageTable")
    check_count("page_size", table.page_size)
    tensors = [getattr(table, name) for name in _ARRAYS]
    for name, tensor in zip(_ARRAYS, tensors, strict=True):
        if not isinstance(tensor, Tensor) or tensor.ndim != 1:
            raise PageTableError(f"{name} must be a tensor with one axis")
        if tensor.dtype != torch.int32 and (name, tensor.dtype) != ("kv_indices", torch.int64):
            raise PageTableError(f"{name} has the dtype {tensor.dtype}; expected torch.int32")
    sizes = [tensor.shape[0] for tensor in tensors]
    if not sizes[0] == sizes[1] == sizes[2] + 1:
        raise PageTableError(
            f"kv_last_page_len has {sizes[2]} requests, so qo_indptr and kv_indptr need {sizes[2] + 1} "
            f"entries; they have {sizes[0]} and {sizes[1]}"
        )
    if len({(tensor.device, tensor.dtype) for tensor in tensors}) > 1:
        return [tensor.cpu().numpy().copy() for tensor in tensors]
    joined, n = torch.cat(tensors).cpu().numpy(), sizes[0]
    return [joined[:n], joined[n : 2 * n], joined[2 * n : 3 * n - 1], joined[3 * n - 1 :]]


def _counts(name: str, indptr: NDArray[np.int32]) -> NDArray[np.int64]:
    if indptr[0] != 0:
        raise PageTableError(f"{name} begins at {indptr[0]}; expected 0")
    counts = np.subtract(indptr[1:], indptr[:-1], dtype=np.int64)
    _refuse(counts < 0, lambda i: f"has a {name} that falls from {indptr[i]} to {indptr[i + 1]}")
    return counts


def _check_lengths(host: HostTable, kv_lens: Tensor) -> None:
    if (kv_lens.is_floating_point() and kv_lens.numel()) or kv_lens.shape != host.kv_lens.shape:
        raise PageTableError(
            f"kv_lens is {kv_lens.dtype} {list(kv_lens.shape)}; expected {len(host.kv_lens)} integers"
        )
    given, pages = kv_lens.cpu().numpy(), np.diff(host.kv_indptr)
    _refuse(
        given != host.kv_lens,
        lambda i: (
            f"has a length of {given[i]}, but its {pages[i]} pages of {host.page_size} "
            f"and its last page length give {host.kv_lens[i]}"
        ),
    )


def _refuse(faulty: NDArray[np.bool_], fault_of: Callable[[int], str]) -> None:
    if faulty.any():
        request = int(faulty.argmax())
        raise PageTableError(f"request {request} {fault_of(request)}")
