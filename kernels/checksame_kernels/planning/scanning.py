"""The fast path of `validation.to_host`, in C++, for the usual table: dense int32 tensors on the host."""

from ctypes import c_int64

import numpy as np
import torch
from torch import Tensor

from checksame_kernels.planning.page_table import PageTable
from checksame_kernels.planning.planner import library
from checksame_kernels.planning.structs import SCAN
from checksame_kernels.planning.validation import PINNED_LEAD, HostTable, address_of

_PINNED_FROM = 16_384  # pages; a shorter list goes to the device faster in one copy with the rest of the plan
_HOST = torch.device("cpu")
_Findings = c_int64 * 4  # see csrc/planner/scan.h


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
    # One block holds [the rest of a pinned plan][pages][qo_indptr][kv_indptr][kv_lens].
    words, pinned, lead = entries + 3 * n + 2, None, 0
    if for_gpu and entries >= _PINNED_FROM:
        pinned, lead = (
            torch.empty(PINNED_LEAD + words, dtype=torch.int32, device=_HOST, pin_memory=True),
            PINNED_LEAD,
        )
        block, pages_at = pinned.numpy(), pinned.data_ptr() + 4 * lead
    else:
        pages_at = address_of(block := np.empty(words, np.int32))
    at, found = pages_at + 4 * entries, _Findings()
    if not library().scan(SCAN.pack(*map(Tensor.data_ptr, tensors), at, pages_at, n, entries, size), found):
        return None
    owned, max_queries, max_page, tokens = found[:]
    kv_start = (qo_start := lead + entries) + n + 1
    parts = (block[qo_start:kv_start], block[kv_start : kv_start + n + 1], block[kv_start + n + 1 :])
    addresses = (at, at + 4 * (n + 1), at + 8 * (n + 1))
    return HostTable(
        *parts, block[lead : lead + owned], size, max_queries, max_page, tokens, addresses, pinned
    )


def _is_usual(x: Tensor) -> bool:
    return type(x) is Tensor and x.is_cpu and x.dtype is torch.int32 and x.stride() == (1,)
