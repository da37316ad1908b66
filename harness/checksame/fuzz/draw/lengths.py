"""Draws the requests of a batch. Everything shrinks towards one request of one token."""

from dataclasses import replace
from itertools import cycle, islice

from hypothesis import strategies as st

from checksame.backends import Contract
from checksame.basics.choices import Between, draw_length, pick, rarely
from checksame.fuzz.draw.choosing import drawing
from checksame.fuzz.limits import Limits
from checksame.problem import Request

_SHAPES = (
    "decode",
    "decode",
    "mixed",
    "mixed",
    "mixed",
    "append",
    "append",
    "prompt",
    "equal",
    *["draft"] * 2,
)
_DRAFT_LENGTHS = (2, 8)  # in speculative decoding, every request has the same few queries
# A batch first draws how long its requests may be: each of these lies just past a power of two.
_KEY_SCALES = (8, 20, 20, 40, 40, 70, 70, 140, 140, 140, 280, 280, 560, 560, 1100, 1100, 2200, 4500)
_QUERY_SCALES = (4, 4, 9, 9, 20, 20, 40, 40, 70, 70, 140, 140, 300)
_COUNTS = (1, 1, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5, 6, 8)
_DISTINCT = 9  # requests of a large batch that are drawn one by one


@st.composite
def lengths(draw: st.DrawFn, *, max_length: int, page_size: int = 16) -> int:
    """Lengths from 1: tiny, on or beside an edge of a page or a tile, or anywhere."""
    if max_length < 1:
        raise ValueError(f"max_length={max_length} must be at least 1")
    return draw_length(drawing(draw), max_length, page_size)


@st.composite
def request_lists(
    draw: st.DrawFn, *, contract: Contract | None = None, limits: Limits | None = None, page_size: int = 16
) -> tuple[Request, ...]:
    """Decode steps, drafts, prompts or a mixture; at times many requests, twins or a shared prefix."""
    return draw_requests(drawing(draw), contract or Contract(), limits or Limits(), page_size)


def _scale(between: Between, scales: tuple[int, ...], most: int, one_in: int) -> int:
    """Choose an upper limit for a batch's lengths, from `scales`.

    One time in `one_in`, double the largest of them a random number of times, up to `most`.
    """
    if most > scales[-1] and rarely(between, one_in):
        return min(most, scales[-1] << between(1, (most // scales[-1]).bit_length()))
    return min(most, pick(between, scales))


def _count(between: Between, most: int) -> int:
    if most > 8 and rarely(between, 8):
        edge = pick(between, [n for n in (8, 8, 8, 16, 16, 16, 32, 32, 64, 64, 128) if n < most])
        return min(most, edge + pick(between, (1, 0, between(1, edge // 2))))
    return min(most, pick(between, _COUNTS))


def _mixed(between: Between, contract: Contract, limits: Limits, page_size: int) -> Request:
    keys, queries = (draw_length(between, most, page_size) for most in (limits.keys, limits.queries))
    odd = [name for name in ("no_queries", "no_keys", "more_queries_than_keys") if getattr(contract, name)]
    match pick(between, ["append"] * 4 + ["decode", "decode", "prompt", "context", *odd]):
        case "decode":
            return Request(1, keys)
        case "prompt":
            return Request(queries, queries)
        case "context":  # the edge is where the new tokens begin
            return Request(queries, min(keys + queries, max(limits.keys, queries)))
        case "no_queries":
            return Request(0, 0 if contract.no_keys and rarely(between, 2) else keys)
        case "no_keys":
            return Request(queries, 0)
        case "more_queries_than_keys" if queries > 1:
            return Request(queries, draw_length(between, queries - 1, page_size))
    return Request(min(queries, keys), keys) if rarely(between, 4) else Request(queries, max(keys, queries))


def _long_prefill(between: Between, limits: Limits, page_size: int, overflow: bool) -> Request:
    """Draw many queries after some context, or with `overflow` more queries than keys."""
    queries = max(draw_length(between, limits.queries, page_size) for _ in range(2))
    if overflow:
        return Request(queries, draw_length(between, max(1, (queries - 1) // between(1, 3)), page_size))
    keys = draw_length(between, limits.keys, page_size)
    return Request(queries, keys if keys > queries else min(keys + queries, max(limits.keys, queries)))


def _alike(between: Between, contract: Contract, limits: Limits, page_size: int, queries: int) -> Request:
    if contract.no_keys and rarely(between, 10):
        return Request(queries, 0)
    if contract.no_queries and rarely(between, 16):
        return Request(0, draw_length(between, limits.keys, page_size))
    least = 1 if contract.more_queries_than_keys else queries
    return Request(queries, max(least, draw_length(between, limits.keys, page_size)))


def draw_requests(
    between: Between, contract: Contract, limits: Limits, page_size: int, real: bool = False, reach: int = 0
) -> tuple[Request, ...]:
    """Draw the requests of a batch.

    With a `real` model's heads, speculative drafts are likelier. With a window or chunk (`reach` keys wide),
    long prefills are.
    """
    shapes = [*_SHAPES, *["draft"] * 8 * real, *["overflow"] * contract.more_queries_than_keys]
    shape = pick(between, shapes) if contract.prefill else "decode"
    count = _count(between, limits.requests)
    keys = _scale(between, _KEY_SCALES, limits.keys, 6 if limits.keys > 2**14 else 30)
    queries = _scale(between, _QUERY_SCALES, min(limits.queries, limits.keys), 3)
    if page_size > keys // 2 and rarely(between, 2):  # or large pages would seldom be filled
        keys = min(limits.keys, 3 * page_size)
    if (shape == "overflow" or (shape == "append" and reach)) and not rarely(between, 3):
        count, queries = min(count, 2), max(queries, 300)  # masks go wrong past the first tile of rows
    if shape == "append":
        keys = max(keys, min(limits.keys, 2 * queries))
    if count > 8:
        keys, queries = min(keys, 2 + limits.keys // count), min(queries, 2 + limits.queries // count)
    scaled = replace(limits, keys=min(keys, limits.keys), queries=min(queries, limits.queries, limits.keys))
    each = draw_length(between, min(scaled.queries, 33)) if shape == "equal" else 1
    if shape == "draft":
        each = min(between(*_DRAFT_LENGTHS), limits.queries, limits.keys)

    def one(scale: Limits) -> Request:
        if shape == "prompt":
            return Request(length := draw_length(between, scale.queries, page_size), length)
        if shape in ("append", "overflow") and scale is scaled:
            return _long_prefill(between, scale, page_size, shape == "overflow")
        if shape in ("mixed", "append", "overflow"):
            return _mixed(between, contract, scale, page_size)
        if shape == "draft":
            return Request(each, max(each, draw_length(between, scale.keys, page_size)))
        return _alike(between, contract, scale, page_size, each)

    # Mostly one request is long and the others short: that is an edge too, and leaves it room.
    short = replace(scaled, keys=min(scaled.keys, 140), queries=min(scaled.queries, 20))
    others = scaled if rarely(between, 4) else short
    requests = [one(others) for _ in range(0 if rarely(between, 16) else min(count, _DISTINCT) - 1)]
    requests.insert(between(0, len(requests)), one(scaled))
    requests = list(islice(cycle(requests), count))
    if not any(request.queries for request in requests):
        requests[0] = Request(1, max(1, requests[0].keys))
    return _related(between, [replace(r, id=place) for place, r in enumerate(requests)], page_size)


def _related(between: Between, requests: list[Request], page_size: int) -> tuple[Request, ...]:
    kin = pick(between, ("", "", "", "", "prefix", "prefix", "twin")) if len(requests) > 1 else ""
    if kin == "twin" and (requests[0].queries or any(r.queries for r in requests[:-1])):
        requests[-1] = requests[0]
    if kin == "prefix":
        owner = max(requests, key=lambda r: r.keys - r.queries)
        shared = max(draw_length(between, max(1, owner.keys), page_size), min(page_size, owner.keys))
        requests = [
            r if r is owner else replace(r, prefix=min(shared, r.keys), prefix_id=owner.id) for r in requests
        ]
    return tuple(requests)


def past_reach(
    between: Between, requests: tuple[Request, ...], reach: int, page_size: int, most: int
) -> tuple[Request, ...]:
    """Often lengthen a few requests by `reach`, the number of keys from which a window or chunk hides any.

    Some get a length at which the first visible key lies on or beside the start of a page.
    """
    way = pick(between, ("as drawn", "as drawn", "shifted", "page", "page"))
    if way == "as drawn":
        return requests
    beside = pick(between, (0, 0, 0, 0, 1, -1))
    context = reach - 1 + page_size * between(1, 3) + beside  # the first row sees keys from a page's start on

    def longer(request: Request) -> Request:
        keys = context + request.queries if way == "page" else request.keys + reach + beside
        fits = request.queries <= request.keys <= keys <= most or request.queries <= keys <= request.keys
        return replace(request, keys=keys, prefix=min(request.prefix, keys)) if fits else request

    changed = {request.id for request in sorted(requests, key=lambda r: -r.queries)[: between(1, 3)]}
    return tuple(longer(request) if request.id in changed else request for request in requests)


def past_query_reach(
    between: Between, requests: tuple[Request, ...], reach: int, contract: Contract, limits: Limits
) -> tuple[Request, ...]:
    """Mostly give one request more than `reach` queries, the number up to which a feature changes nothing."""
    longest = max(requests, key=lambda r: r.queries)
    queries, keys = longest.queries + reach, longest.keys + reach
    fits = contract.prefill and queries <= limits.queries and keys <= limits.keys
    if longest.queries > reach or not fits or rarely(between, 4):
        return requests
    return tuple(replace(r, queries=queries, keys=keys) if r == longest else r for r in requests)


def fit(
    requests: tuple[Request, ...], *, pairs: float, keys: int, queries: int, keep_keys: bool = False
) -> tuple[Request, ...]:
    """Cut a batch down to so many query-key pairs, keys and queries in all.

    Lengths shrink by powers of two, so one that lay just past a tile's edge still does.
    """

    def cut(length: int) -> int:
        step = 1 << max(0, (length // 2).bit_length() - 1)
        return length - step if length > 1 else length

    while True:
        too_many_queries = sum(r.queries for r in requests) > queries
        area = sum(r.queries * r.keys for r in requests)
        too_many_queries |= keep_keys and area > pairs and max(r.queries for r in requests) > 2
        if not too_many_queries and area <= pairs and sum(r.keys for r in requests) <= keys:
            return requests
        longest = max(r.queries if too_many_queries else max(r.keys, r.queries) for r in requests)
        drafts = 1 < len(requests) <= 2 * _DISTINCT and {r.queries for r in requests} == {longest}
        if longest <= 2 or (too_many_queries and drafts and longest <= _DRAFT_LENGTHS[1]):
            fewer = requests[: len(requests) * 3 // 4]
            if not any(r.queries for r in fewer):
                return (next(r for r in requests if r.queries),)
            requests = fewer
            continue
        shorter = []
        for r in requests:
            n = cut(r.keys) if r.keys * 2 > longest and not too_many_queries else r.keys
            m = cut(r.queries) if r.queries * 2 > longest else r.queries
            m = min(m, n) if 0 < r.queries <= r.keys else m
            shorter.append(Request(m, n, r.id, min(r.prefix, n), r.prefix_id))
        requests = tuple(shorter)
