"""Strategies for the requests of a batch. Everything shrinks towards one request of one token."""

from dataclasses import replace
from itertools import cycle, islice

from hypothesis import strategies as st

from checksame.backends import Contract
from checksame.fuzz.choosing import between, pick, rarely
from checksame.fuzz.limits import Limits
from checksame.problem import Request

_TILES = (16, 32, 64, 128, 256, 512, 1024, 4096)
_SHAPES = ("decode", "mixed", "mixed", "mixed", "prompt", "equal")


@st.composite
def lengths(draw: st.DrawFn, *, max_length: int, page_size: int = 16) -> int:
    """From 1: short, on or beside an edge of a page or a tile, or anywhere."""
    return draw_length(draw, max_length, page_size)


def draw_length(draw: st.DrawFn, max_length: int, page_size: int = 16) -> int:
    way = between(draw, 0, 4)
    if way == 0 or max_length == 1:
        return between(draw, 1, min(max_length, 40))
    if way == 4:
        return between(draw, 1, max_length)
    if way == 1:
        return between(draw, 1, min(max_length, 600))
    unit = page_size if way == 2 else pick(draw, [t for t in _TILES if t <= max(16, max_length)])
    edge = unit * between(draw, 1, max(1, min(max_length // unit, 33)))
    return max(1, min(max_length, edge + pick(draw, [0, 1, -1])))


@st.composite
def _requests(
    draw: st.DrawFn, contract: Contract, limits: Limits, page_size: int, queries: int | None
) -> Request:
    """`queries` is 0 for a whole prompt, and None for any number."""
    keys = draw_length(draw, limits.keys, page_size)
    if queries is None:
        odd = pick(draw, ["", "", "", "decode", "prompt", "no_queries", "no_keys", "more"])
        queries = 1 if odd == "decode" else draw_length(draw, limits.queries, page_size)
        if odd == "no_queries" and contract.no_queries:
            return Request(0, 0 if contract.no_keys and rarely(draw, 2) else keys)
        if odd == "no_keys" and contract.no_keys:
            return Request(queries, 0)
        if odd == "more" and contract.more_queries_than_keys:
            keys = min(keys, limits.queries)
            return Request(keys + queries, keys)
        return Request(queries, queries if odd == "prompt" else max(keys, queries))
    if queries == 0:
        return Request(min(keys, limits.queries), min(keys, limits.queries))
    return Request(queries, 0 if contract.no_keys and rarely(draw, 12) else max(keys, queries))


@st.composite
def request_lists(
    draw: st.DrawFn, *, contract: Contract | None = None, limits: Limits | None = None, page_size: int = 16
) -> tuple[Request, ...]:
    """Decode steps, prompts, equal query counts or a mixture; at times a crowd, twins or a shared prefix."""
    return draw_requests(draw, contract or Contract(), limits or Limits(), page_size)


def draw_requests(draw: st.DrawFn, contract: Contract, limits: Limits, page_size: int) -> tuple[Request, ...]:
    shape = pick(draw, _SHAPES) if contract.prefill else "decode"
    crowd = limits.requests > 8 and rarely(draw, 16)
    if crowd:
        limits = replace(limits, keys=min(limits.keys, 20), queries=min(limits.queries, 3))
    queries = {"decode": 1, "prompt": 0, "mixed": None}.get(shape)
    if shape == "equal":
        queries = between(draw, 1, min(limits.queries, limits.keys, 33))
    one = _requests(contract, limits, page_size, queries)
    requests = draw(st.lists(one, min_size=1, max_size=min(limits.requests, 8 if rarely(draw, 3) else 3)))
    if not any(request.queries for request in requests):
        requests[0] = Request(1, max(1, requests[0].keys))
    if crowd:
        requests = list(islice(cycle(requests), between(draw, len(requests), limits.requests)))
    requests = [replace(request, id=place) for place, request in enumerate(requests)]

    kin = pick(draw, ["", "", "", "prefix", "twin"])
    if kin == "twin" and len(requests) < limits.requests:
        requests.append(requests[0])
    if kin == "prefix" and len(requests) > 1:
        shared = draw_length(draw, max(1, requests[0].keys), page_size)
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
