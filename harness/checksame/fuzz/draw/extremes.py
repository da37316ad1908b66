"""Draws batches that are extreme in one dimension (an axis), such as heads or keys, and small in the others.

A kernel with a fixed capacity fails every case past it, so one case at an axis's maximum tests all lower
thresholds. Independent draws would seldom get there; a campaign takes the axes in turn.
"""

from typing import Literal

from checksame.backends import Contract
from checksame.basics.choices import Between, draw_length, pick, rarely
from checksame.fuzz.draw import features
from checksame.fuzz.draw.space import declared, kinds
from checksame.fuzz.draw.specialisation import Wish
from checksame.fuzz.limits import Limits
from checksame.problem import Case, Request

Axis = Literal[
    "heads", "edges", "requests", "keys", "pages", "queries", "blind rows", "causal window", "open window"
]
# Past the usual limits: keys or queries of one request, queries of a batch, and elements of one request's K.
GiantAxis = Literal["giant keys", "giant queries", "giant batch", "giant sequence"]
WINDOWS = ("causal window", "open window")  # the second has no causal mask
_CAUSAL = {"causal window": True, "open window": False, "blind rows": True}  # what those axes need
_LARGEST_PAGE = {"pages": 1, "requests": 16}  # each request takes a whole page
_GIANT_BATCH = 2**17  # queries


def axes(contract: Contract) -> list[Axis]:
    """List the axes that the contract allows; repeats make one likelier."""
    found: list[Axis] = ["heads", "edges", "requests", "keys", "pages"]
    if contract.prefill:
        found += ["queries", "queries"]
    if contract.prefill and contract.causal and contract.more_queries_than_keys:
        found.append("blind rows")
    if (
        contract.prefill
        and any(map(features.slides, features.offered(contract)))
        and "paged" in kinds(contract)
    ):
        windows: list[Axis] = declared(contract, causal="causal window", non_causal="open window")
        found += windows
    return found


def giant_axes(contract: Contract, limits: Limits) -> list[GiantAxis]:
    """List the axes on which the limits go past the usual ones."""
    found: list[GiantAxis] = []
    if limits.giant_bytes and limits.keys > limits.usual_keys:
        found += ["giant keys", "giant sequence"]
    if limits.giant_bytes and contract.prefill and min(limits.queries, limits.keys) > limits.usual_queries:
        found += ["giant queries", "giant batch"]
    return found


def wish_for(axis: Axis | GiantAxis, contract: Contract) -> Wish:
    """Describe a specialisation that leaves room to go far along an axis."""
    if axis in ("heads", "giant sequence"):
        return Wish("model")
    sliding = [*filter(features.slides, features.offered(contract))][:1] if axis in WINDOWS else []
    return Wish("few", sliding, _CAUSAL.get(axis), _LARGEST_PAGE.get(axis, 0))


def draw_requests(
    between: Between, axis: Axis, contract: Contract, limits: Limits, page_size: int
) -> tuple[Request, ...]:
    if axis == "queries" or axis in WINDOWS:
        lengths = [_long_prefill(between, limits, page_size, axis in WINDOWS)]
    elif axis == "blind rows":  # whole tiles of rows that see no key
        queries = _past_an_edge(between, limits.queries)
        lengths = [(queries, draw_length(between, min(limits.keys, queries // 2 + 1), page_size))]
    else:
        few = min(pick(between, (1, 1, 1, 2, 5)), limits.queries) if contract.prefill else 1
        counts = [min(keys, limits.keys) for keys in _key_counts(between, axis, limits, page_size)]
        lengths = [(min(few, keys), keys) for keys in counts]
    if len(lengths) == 1 and rarely(between, 2):
        lengths.insert(between(0, 1), (1, draw_length(between, min(limits.keys, 140), page_size)))
    return tuple(Request(m, n, place) for place, (m, n) in enumerate(lengths[: limits.requests]))


def giant_requests(
    between: Between, axis: GiantAxis, limits: Limits, key_elements: int
) -> tuple[Request, ...]:
    """Draw the requests for a giant axis. One key has `key_elements` elements in K."""
    queries = min(limits.queries, limits.keys)
    match axis:
        case "giant keys":
            return (Request(1, _past_an_edge(between, limits.keys)),)
        case "giant sequence":
            return (Request(1, min(limits.keys, 2**31 // key_elements + between(1, 4096))),)
        case "giant queries":
            return (Request(length := _past_an_edge(between, queries), length),)
    length = between(limits.usual_queries // 2 + 1, limits.usual_queries)
    return tuple(Request(length, length, n) for n in range(min(limits.requests, _GIANT_BATCH // length + 1)))


def needed_checks(axis: Axis, case: Case) -> list[str]:
    """List the extra checks that an extreme case needs to reveal a skipped key or an imprecise long sum."""
    if axis in ("heads", "requests"):
        return []
    telling = case.values in ("normal", "flat") and (case.dtype != "bf16" or max(case.kv_lens) < 300)
    return ["census"] * (not telling) + ["sums"] * (axis in ("keys", "pages"))


def _past_an_edge(between: Between, most: int) -> int:
    """Draw a number up to `most`: one past the largest power of two below `most`, or any from there on."""
    edge = 1 << max(0, (most - 1).bit_length() - 1)
    return min(most, edge + 1) if rarely(between, 2) else between(min(most, edge + 1), most)


def _key_counts(between: Between, axis: Axis, limits: Limits, page_size: int) -> list[int]:
    match axis:
        case "heads":
            return [_past_an_edge(between, pick(between, (80, 160, 160, 280)))]
        case "requests":
            kinds = [draw_length(between, 5, page_size) for _ in range(3)]
            return [kinds[place % 3] for place in range(_past_an_edge(between, limits.requests))]
        case "edges":
            powers = [2**n + beside for n in range(4, 11) for beside in (0, 1, -1)[: 3 if n < 9 else 2]]
            pages = [min(page_size, 64) * between(1, 5) + beside for beside in (0, 1, -1)]
            counts = [*powers, *(max(1, keys) for keys in pages), 192, 384]
            first = between(0, len(counts) - 1)
            return counts[first:] + counts[:first]
    halvings = between(0, 1) + (axis == "pages")
    return [_past_an_edge(between, max(1, limits.keys >> halvings))]


def _long_prefill(between: Between, limits: Limits, page_size: int, after_context: bool) -> tuple[int, int]:
    """Draw (queries, keys) with several tiles of rows. The fewer the rows, the longer their context."""
    most = min(limits.queries, limits.keys)
    halvings = 0 if after_context else between(0, 2)
    queries = _past_an_edge(between, max(1, most >> halvings))
    if not after_context and not halvings and rarely(between, 2):
        return queries, queries
    context = most << 2 if halvings == 2 else draw_length(between, most << halvings, page_size)
    return queries, min(limits.keys, queries + context)
