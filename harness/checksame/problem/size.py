"""What a case costs in memory and arithmetic, and a cheaper variant of it."""

import math
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from checksame.basics.tensors import DTYPES, INT32_MAX
from checksame.errors import ChecksameError
from checksame.problem.cache import cache_dtype, page_shapes
from checksame.problem.case import Case

CPU_FLOPS = 4e8  # of a named case on a CPU, where emulated kernels do about 1e9 a second


def flops(case: Case) -> int:
    """Count the operations of the two matrix products, as if no key were masked."""
    if case.steps:
        return sum(map(flops, case.calls))
    pairs = sum(r.queries * min(r.keys, case.attention.gathers or r.keys) for r in case.requests)
    return 2 * case.q_heads * (case.qk_dim + case.v_dim) * pairs


def _pool_pages(case: Case) -> int:
    """Return an upper bound on the pages of the pool; shared prefixes need fewer."""
    return case.first_page + sum(-(-n // case.page_size) for n in case.kv_lens) * (1 + case.page_gap) + 1


def memory_needed(case: Case) -> int:
    """Estimate the bytes needed to build and judge the case, without allocating."""
    if case.steps:  # as if no page were used again; the model of the cache is a second pool
        return 2 * sum(map(memory_needed, case.calls))
    item = cache_dtype(case).itemsize
    page = sum(case.layers * math.prod(shape) + case.page_padding for shape in page_shapes(case))
    copies = 1 + case.pointers + bool(case.checks) + ("append" in case.checks)
    width, longest = case.qk_dim + case.v_dim, max(case.kv_lens)
    pages = _pool_pages(case) * (copies + 1) - case.first_page  # the used pages have a snapshot
    logical = case.attention.cache.dtype(DTYPES[case.dtype]).itemsize
    cache = pages * page * item + (1 + copies) * case.total_keys * case.kv_heads * width * logical
    if gathers := case.attention.gathers:  # there may be a second pool
        cache += (pages - case.first_page * copies) * page * item + 80 * case.total_queries * gathers
    tables = 64 * case.total_keys + 16 * len(case.requests) * (longest // case.page_size + 1)
    rows = (case.total_queries + case.q_padding) * case.q_heads * (6 * case.qk_dim + 36 * case.v_dim)
    return cache + tables + rows + 8 * longest * (2 * width + 6 * case.group)


def memory_free(device: torch.device) -> int:
    if device.type == "cuda":
        spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + spare
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for container in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path(container).read_text()))
    return min(limits)


def require_room(case: Case, device: torch.device) -> None:
    for earlier in case.after:
        require_room(earlier, device)
    needed, free = memory_needed(case), memory_free(device)
    what = f"case {case.name}" if case.name else "the case"
    if needed > free:
        raise ChecksameError(
            f"{what} needs about {needed / 2**30:,.1f} GiB; {device} has {free / 2**30:,.1f}"
        )
    if max(case.total_keys, case.total_queries, _pool_pages(case)) > INT32_MAX:
        raise ChecksameError(f"{what} has more tokens or pages than an int32 page table can count")


def reduced(case: Case, budget: float = CPU_FLOPS) -> Case:
    """Cut a case down to `budget` operations: first its heads, then its queries, then its pages."""
    if case.steps:
        calls = [reduced(call, budget / len(case.steps)) for call in case.calls]
        steps = [replace(s, requests=call.requests) for s, call in zip(case.steps, calls, strict=True)]
        return min(calls, key=lambda call: call.q_heads).edit(steps=tuple(steps))
    while flops(case) > budget and (smaller := _halved(case)) != case:
        case = smaller
    return case


def _halved(case: Case) -> Case:
    if case.kv_heads > 2:
        return case.edit(kv_heads=case.kv_heads // 2, q_heads=case.kv_heads // 2 * case.group)
    if case.kind == "mla" and case.q_heads > 16:
        return case.edit(q_heads=max(16, case.q_heads // 2))
    if max(case.qo_lens) > 16:
        requests = [replace(r, queries=max(min(r.queries, 16), r.queries // 2)) for r in case.requests]
        return case.edit(requests=tuple(requests))
    requests = []
    for r in case.requests:  # whole pages go, so the last one keeps its length
        keys = r.keys - max(0, r.keys - r.queries) // case.page_size // 2 * case.page_size
        requests.append(replace(r, keys=keys, prefix=min(r.prefix, keys)))
    return case.edit(requests=tuple(requests))
