"""Recognises out-of-memory errors, so that they are not reported as a kernel's fault."""

import resource
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from checksame.problem.cache import page_elements
from checksame.problem.case import Case

_SIGNS = ("out of memory", "can't allocate memory", "cannot allocate memory", "alloc_failed", "bad_alloc")
_VAST = 2**29  # elements below the first page
_ALLOWANCE = 3 << 29  # bytes that a kernel may allocate beside a vast pool
_STATM = Path("/proc/self/statm")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.cuda.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError | OSError) and any(sign in str(error).lower() for sign in _SIGNS)


def has_vast_pool(case: Case) -> bool:
    return case.first_page > 0 and case.first_page * page_elements(case) >= _VAST


@contextmanager
def no_copy_of_the_pool(case: Case, device: torch.device) -> Iterator[None]:
    """Make a kernel's copy of a vast pool fail at once, by limiting the address space.

    On a CPU the pages below a high `first_page` cost no memory, but copying them takes seconds and gigabytes.
    """
    if device.type != "cpu" or not has_vast_pool(case) or not _STATM.exists():
        yield
        return
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    limit = int(_STATM.read_text().split()[0]) * resource.getpagesize() + _ALLOWANCE
    resource.setrlimit(resource.RLIMIT_AS, (limit if soft < 0 else min(limit, soft), hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))
