"""Draws a layout for a specialisation: lengths, page placement, values and a check.

None of these makes a kernel compile anew.
"""

from dataclasses import replace
from typing import Any

from checksame.attention import Attention, Feature, Shape
from checksame.basics.choices import Between, pick, rarely
from checksame.fuzz.draw import extremes, settings
from checksame.fuzz.draw.checks import draw_check, has_work
from checksame.fuzz.draw.lengths import draw_requests, fit, past_query_reach, past_reach
from checksame.fuzz.draw.specialisation import Specialisation, feature_draw
from checksame.problem import Case, Request
from checksame.problem.case import Values
from checksame.problem.size import flops, memory_needed

# Most faults show in small cases, which cost less. A case's size limits are divided by one of these.
_PARTS_OF_THE_LIMITS = (16, 16, 16, 16, 16, 8, 8, 4, 2, 1)
_FOR_GIANTS: list[Values] = ["offset", "needle", "flat"]  # other patterns hide errors in very long rows
_GIANT_FLOPS = 5e12  # 2^16 queries and keys under two heads of dim 128; the reference takes seconds
_FEW_CHANNELS = 8 * 256  # query heads times the QK and V dims


def draw_layout(between: Between, specialisation: Specialisation) -> Case:
    """Draw an ordinary batch."""
    space, keys = specialisation.space, specialisation.keys
    contract, limits, size = space.contract, space.limits.usual, keys["page_size"]
    requests = draw_requests(
        between, contract, limits, size, bool(specialisation.model), specialisation.reach
    )
    if specialisation.query_reach:
        requests = past_query_reach(between, requests, specialisation.query_reach, contract, limits)
    if specialisation.reach:
        requests = past_reach(between, requests, specialisation.reach, size, limits.keys)
    few = keys["q_heads"] * (keys["head_dim"] + keys["v_head_dim"]) <= _FEW_CHANNELS
    part = 1 if few and not rarely(between, 5) else pick(between, _PARTS_OF_THE_LIMITS)
    requests = _fitted(between, specialisation, requests, part, max(part, pick(between, (4, 4, 2, 1))))
    return _completed(between, specialisation, draw_call(between, specialisation, requests))


def draw_extreme_layout(between: Between, specialisation: Specialisation, axis: extremes.Axis) -> Case:
    """Draw a batch that goes as far along one axis as the limits and the specialisation allow."""
    space, size = specialisation.space, specialisation.keys["page_size"]
    requests = extremes.draw_requests(between, axis, space.contract, space.limits.usual, size)
    if axis in extremes.WINDOWS:
        requests = past_reach(between, requests, specialisation.reach, size, space.limits.usual.keys)
    requests = _fitted(between, specialisation, requests, 1, 1)
    case = _completed(between, specialisation, draw_call(between, specialisation, requests))
    needed = [name for name in extremes.needed_checks(axis, case) if name in space.checks]
    needed = [name for name in needed if has_work(name, case)]
    return replace(case, checks=tuple(needed)) if needed and case.checks else case


def draw_giant_layout(between: Between, specialisation: Specialisation, axis: extremes.GiantAxis) -> Case:
    """Draw a batch past the usual size limits, halving its lengths until it fits in memory.

    It has one layer, no gaps between pages, and no optional check.
    """
    keys, limits = specialisation.keys, specialisation.space.limits
    requests = extremes.giant_requests(between, axis, limits, keys["kv_heads"] * keys["head_dim"])
    case = draw_call(between, specialisation, requests)
    case = replace(case, values=pick(between, _FOR_GIANTS), focus=-1, page_gap=0, layers=1, layer=0)
    while case.total_keys > 2 * len(case.requests):
        if memory_needed(case) <= limits.giant_bytes and flops(case) <= _GIANT_FLOPS:
            break
        halved = (replace(r, queries=r.queries // 2 + 1, keys=r.keys // 2 + 1) for r in case.requests)
        case = case.edit(requests=tuple(halved))
    return case


def draw_call(between: Between, specialisation: Specialisation, requests: tuple[Request, ...]) -> Case:
    """Complete some requests to a case, with page placement, values and the features' run-time data."""
    space, keys = specialisation.space, specialisation.keys

    if each := specialisation.queries:
        requests = _with_equal_queries(requests, each)
    if _unsuited(specialisation, requests):  # a feature may need each query to have its own key
        requests = tuple(replace(r, keys=max(r.keys, r.queries)) for r in requests)
    longest = max(requests, key=lambda r: (r.queries > 0, r.keys))
    drawn = settings.draw_memory(between, space.contract, keys)
    drawn |= settings.draw_values(between, specialisation, longest.keys)
    for feature in specialisation.features:
        if feature.data_keys:
            again = feature.draw(feature_draw(between, space, keys, longest.queries, longest.keys))
            drawn |= {key: getattr(again, key) for key in feature.data_keys}
    off = {key: x for feature in _unsuited(specialisation, requests) for key, x in feature.off().items()}
    return Case(requests, **{**drawn, **keys, **off})


def _with_equal_queries(requests: tuple[Request, ...], queries: int) -> tuple[Request, ...]:
    return tuple(replace(r, queries=queries, keys=max(r.keys, queries)) for r in requests)


def _unsuited(specialisation: Specialisation, requests: tuple[Request, ...]) -> list[Feature]:
    lengths = tuple(r.queries for r in requests), tuple(r.keys for r in requests)
    shape = Shape(
        *lengths,
        specialisation.keys["q_heads"],
        specialisation.keys["head_dim"],
        v_dim=specialisation.keys["v_head_dim"],
    )
    return [feature for feature in specialisation.features if not feature.suits(shape)]


def _completed(between: Between, specialisation: Specialisation, case: Case) -> Case:
    """Finish a random test case by choosing the options that depend on its other settings.

    These are whether pages that the mask hides are freed, which extra checks run, whether page ids are
    large, and the settings of the `serving` check.
    """
    space = specialisation.space
    freed = space.contract.freed_pages and case.attention.frees_pages and rarely(between, 2)
    # Chunks have other numbers of queries, for which such a kernel may compile anew.
    usable = [name for name in space.checks if name != "chunks" or not specialisation.queries]
    if space.contract.own_features:  # a backend's own mask or score mod rules out some checks too
        own = space.contract.applied_to(case)
        usable = [name for name in usable if name == "sums" or has_work(name, own)] or usable
    checks = draw_check(between, usable, case, large=flops(case) > space.limits.flops / 8)
    changes: dict[str, Any] = {"freed_pages": freed, "checks": checks}
    case = replace(case, **changes | settings.draw_high_pages(between, case, space.limits))
    return settings.with_serving(between, case) if "serving" in case.checks else case


def _fitted(
    between: Between, specialisation: Specialisation, requests: tuple[Request, ...], part: int, of_flops: int
) -> tuple[Request, ...]:
    """Cut a batch down to 1 / `part` of the limit on elements, and 1 / `of_flops` of that on flops."""
    keys, limits = specialisation.keys, specialisation.space.limits
    q_heads, kv_heads, dim = keys["q_heads"], keys["kv_heads"], keys["head_dim"]
    pairs = limits.flops / of_flops / (2 * q_heads * (dim + keys["v_head_dim"]))
    # Each request takes a whole page, however short it is.
    most = requests[: max(8, 2 * limits.elements // (keys["page_size"] * kv_heads * dim))]
    if each := specialisation.queries:  # fitted as a decode, so that only the keys are cut
        most = _with_equal_queries(most[: max(1, int(pairs / 4) // each**2)], 1)
        pairs /= each + (each > 1)
    listed = Attention(
        1.0, specialisation.features
    ).gathers  # a kernel may gather all of these for each query
    queries = min(limits.elements // 4 // part // q_heads, limits.elements * 32 // max(1, listed)) // dim
    return fit(
        most if any(request.queries for request in most) else requests,
        pairs=pairs,
        keys=limits.elements // part // (kv_heads * dim),
        queries=max(8, queries),
        keep_keys=rarely(between, 2),
    )
