"""The edge conditions that a case can hit, such as a full last page. A campaign reports their counts."""

from collections.abc import Callable

from checksame.problem import Case
from checksame.problem.cache import page_elements
from checksame.problem.placement import shares_pages


def _any_length(holds: Callable[[int, int], bool]) -> Callable[[Case], bool]:
    return lambda case: any(keys > 1 and holds(keys, case.page_size) for keys in case.kv_lens)


def _last_page(case: Case) -> int:
    """Estimate the highest page id in use, counting a shared page once for each request."""
    return case.first_page + sum(-(-keys // case.page_size) for keys in case.kv_lens) - 1


EDGES: dict[str, Callable[[Case], bool]] = {
    "page size 1": lambda case: case.page_size == 1,
    "odd page size": lambda case: case.page_size & (case.page_size - 1) != 0,
    "full last page": _any_length(lambda keys, size: size > 1 and keys % size == 0),
    "one past a page": _any_length(lambda keys, size: size > 2 and keys % size == 1),
    "tile edge": _any_length(lambda keys, size: keys > 2 and keys % 64 in (63, 0, 1)),
    "one key": lambda case: 1 in case.kv_lens,
    "over 4096 keys": lambda case: max(case.kv_lens) > 4096,
    "over 65536 keys": lambda case: max(case.kv_lens) > 65536,
    "over 128 queries": lambda case: max(case.qo_lens) > 128,
    "over 128 requests": lambda case: len(case.requests) > 128,
    "decode beside prefill": lambda case: 1 in case.qo_lens and max(case.qo_lens) > 1,
    "odd group": lambda case: case.group & (case.group - 1) != 0,
    "shuffled pages": lambda case: case.page_order == "shuffled",
    "shared pages": shares_pages,
    "page id 2^16": lambda case: _last_page(case) >= 2**16,
    "offset 2^31": lambda case: _last_page(case) * page_elements(case) >= 2**31,
    "offset 2^32": lambda case: _last_page(case) * page_elements(case) >= 2**32,
    "extreme scores": lambda case: case.values in ("shifted", "level"),
    "server steps": lambda case: bool(case.steps),
    "graph replays": lambda case: sum(step.graph for step in case.steps) > 1,
}


def edges(case: Case) -> list[str]:
    return [name for name, touches in EDGES.items() if touches(case)]
