"""Strategies for the requests of a batch. Everything shrinks towards one request of one token."""

from dataclasses import replace
from itertools import cycle, islice

from hypothesis import strategies as st

from checksame.backends import Contract
from checksame.fuzz.limits import Limits
from checksame.problem import Request

_TILES = (16, 32, 64, 128, 256, 512, 1024, 4096)
_SHAPES = ("decode", "mixed", "mixed", "mixed", "prompt", "equal")


def rarely(one_in: int) -> st.SearchStrategy[bool]:
    return st.sampled_from([False] * (one_in - 1) + [True])


@st.composite
def lengths(draw: st.DrawFn, *, max_length: int, page_size: int = 16) -> int:
    """From 1: short, on or beside an edge of a page or a tile, or anywhere."""
    way = draw(st.integers(0, 4))
    if way == 0 or max_length == 1:
        return draw(st.integers(1, min(max_length, 40)))
    if way == 4:
        return draw(st.integers(1, max_length))
    if way == 1:
        return draw(st.integers(1, min(max_length, 600)))
    unit = page_size if way == 2 else draw(st.sampled_from([t for t in _TILES if t <= max(16, max_length)]))
    edge = unit * draw(st.integers(1, max(1, min(max_length // unit, 33))))
    return max(1, min(max_length, edge + draw(st.sampled_from([0, 1, -1]))))


@st.composite
def _requests(
    draw: st.DrawFn, contract: Contract, limits: Limits, page_size: int, queries: int | None
) -> Request:
    """`queries` is 0 for a whole prompt, and None for any number."""
    keys = draw(lengths(max_length=limits.keys, page_size=page_size))
    if queries is None:
        odd = draw(st.sampled_from(["", "", "", "decode", "prompt", "no_queries", "no_keys", "more"]))
        queries = 1 if odd == "decode" else draw(lengths(max_length=limits.queries, page_size=page_size))
        if odd == "no_queries" and contract.no_queries:
            return Request(0, 0 if contract.no_keys and draw(st.booleans()) else keys)
        if odd == "no_keys" and contract.no_keys:
            return Request(queries, 0)
        if odd == "more" and contract.more_queries_than_keys:
            keys = min(keys, limits.queries)
            return Request(keys + queries, keys)
        return Request(queries, queries if odd == "prompt" else max(keys, queries))
    if queries == 0:
        return Request(min(keys, limits.queries), min(keys, limits.queries))
    return Request(queries, 0 if contract.no_keys and draw(rarely(12)) else max(keys, queries))


@st.composite
def request_lists(
    draw: st.DrawFn, *, contract: Contract | None = None, limits: Limits | None = None, page_size: int = 16
) -> tuple[Request, ...]:
    """Decode steps, prompts, equal query counts or a mixture; at times a crowd, twins or a shared prefix."""
    contract, limits = contract or Contract(), limits or Limits()
    shape = draw(st.sampled_from(_SHAPES)) if contract.prefill else "decode"
    crowd = limits.requests > 8 and draw(rarely(16))
    if crowd:
        limits = replace(limits, keys=min(limits.keys, 20), queries=min(limits.queries, 3))
    queries = {"decode": 1, "prompt": 0, "mixed": None}.get(shape)
    if shape == "equal":
        queries = draw(st.integers(1, min(limits.queries, limits.keys, 33)))
    one = _requests(contract, limits, page_size, queries)
    requests = draw(st.lists(one, min_size=1, max_size=min(limits.requests, 8 if draw(rarely(3)) else 3)))
    if not any(request.queries for request in requests):
        requests[0] = Request(1, max(1, requests[0].keys))
    if crowd:
        requests = list(islice(cycle(requests), draw(st.integers(len(requests), limits.requests))))
    requests = [replace(request, id=place) for place, request in enumerate(requests)]

    kin = draw(st.sampled_from(["", "", "", "prefix", "twin"]))
    if kin == "twin" and len(requests) < limits.requests:
        requests.append(requests[0])
    if kin == "prefix" and len(requests) > 1:
        shared = draw(lengths(max_length=max(1, requests[0].keys), page_size=page_size))
        requests[1:] = [replace(request, prefix=min(shared, request.keys)) for request in requests[1:]]
    return tuple(requests)


def fit(requests: tuple[Request, ...], *, pairs: float, keys: int, queries: int) -> tuple[Request, ...]:
    """Cuts a batch down to so many query-key pairs, keys and queries in all. A cut keeps a length's edge."""

    def cut(length: int) -> int:
        step = 1 << max(0, (length // 2).bit_length() - 1)
        return length - step if length > 1 else length

    while True:
        too_many_queries = sum(r.queries for r in requests) > queries
        area = sum(r.queries * r.keys for r in requests)
        if not too_many_queries and area <= pairs and sum(r.keys for r in requests) <= keys:
            return requests
        longest = max(r.queries if too_many_queries else max(r.keys, r.queries) for r in requests)
        if longest <= 2:
            fewer = requests[: len(requests) * 3 // 4]
            if not any(r.queries for r in fewer):
                return requests
            requests = fewer
            continue
        shorter = []
        for r in requests:
            n = cut(r.keys) if r.keys * 2 > longest and not too_many_queries else r.keys
            m = cut(r.queries) if r.queries * 2 > longest else r.queries
            m = min(m, n) if 0 < r.queries <= r.keys else m
            shorter.append(Request(m, n, r.id, min(r.prefix, n), r.prefix_id))
        requests = tuple(shorter)
