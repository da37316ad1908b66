"""The fast path of `validation.to_host`, in C++, for the usual table: dense int32 tensors on the host."""

from ctypes import addressof

import numpy as np
import torch
from torch import Tensor

from checksame_kernels.planning.page_table import PageTable
from checksame_kernels.planning.planner import address_of, library
from checksame_kernels.planning.structs import Scan
from checksame_kernels.planning.validation import PINNED_LEAD, HostTable

_PINNED_FROM = 16_384  # pages; a shorter list goes to the device faster in one copy with the rest of the plan


def scanned(table: PageTable, *, for_gpu: bool = False) -> HostTable | None:
    """Copies and checks the table. Returns None for any other kind of table, and for one with a fault.

    `for_gpu` copies a long page list straight into pinned memory, so the host passes over it only once.
    """
    if not isinstance(table, PageTable) or type(size := table.page_size) is not int or not 0 < size < 2**31:
        return None
    tensors = (table.qo_indptr, table.kv_indptr, table.kv_last_page_len, table.kv_indices)
    if not all(map(_is_usual, tensors)):
        return None
    qo_size, kv_size, n, entries = map(Tensor.numel, tensors)
    if not qo_size == kv_size == n + 1:
        return None
    pinned = None
    if for_gpu and entries >= _PINNED_FROM:
        pinned = torch.empty(PINNED_LEAD + entries, dtype=torch.int32, device="cpu", pin_memory=True)
    copy, pages = (
        np.empty(3 * n + 2, np.int32),
        np.empty(entries, np.int32) if pinned is None else pinned.numpy()[PINNED_LEAD:],
    )
    scan = Scan(*map(Tensor.data_ptr, tensors), address_of(copy), address_of(pages), n, entries, size)
    if not library().scan(addressof(scan)):
        return None
    parts = (copy[: n + 1], copy[n + 1 : 2 * n + 2], copy[2 * n + 2 :], pages[: scan.owned])
    return HostTable(*parts, size, scan.max_queries, scan.max_page, pinned)


def _is_usual(x: Tensor) -> bool:
    return type(x) is Tensor and x.is_cpu and x.dtype is torch.int32 and x.stride() == (1,)
