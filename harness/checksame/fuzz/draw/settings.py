"""Draws a layout's settings: where its pages lie, and its values. They are independent, so edges combine."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from checksame.attention.rotation import draw_rope
from checksame.backends import Contract
from checksame.basics.choices import Between, draw_length, pick, rarely
from checksame.basics.tensors import INT32_MAX
from checksame.fuzz.draw.specialisation import Specialisation
from checksame.fuzz.limits import Limits
from checksame.problem import Case, Serving
from checksame.problem.cache import cache_dtype, page_elements

_SATURATING = 0.005  # a scale under which new keys pass the range of fp8
_VALUES = (
    *("normal", "normal", "normal", "normal", "sharp", "sharp", "flat", "flat", "offset", "offset"),
    *("outliers", "shifted", "level", "level", "needle", "needle", "census", "tally", "tally"),
)
_FOR_LONG_ROWS = ("offset",) * 5 + ("tally", "tally", "flat")  # sums that drift, and keys that weigh little
# Under a larger scale, these patterns' scores would not fit the 16 bits that some right kernels keep them in.
_HUGE_SCORES, _LARGEST_SCALE_FOR_THEM = ("shifted", "level"), 0.25
_PAGE_ORDERS = (*["consecutive"] * 2, *["shuffled"] * 4, "reversed", "swapped")
_UNUSED = ("zeros", "noise", "large", "inf", "nan", "nan")
_HIGH_IDS = (2**7, 2**8, 2**8, 2**10, 2**11, 2**12, 2**15, 2**16, 2**16)


def draw_memory(between: Between, contract: Contract, keys: Mapping[str, Any]) -> dict[str, Any]:
    """Draw how the pages and the queries lie in memory. `keys` are those of the specialisation."""
    memory: dict[str, Any] = {
        "page_order": pick(between, _PAGE_ORDERS),
        "page_gap": pick(between, (0, 0, 0, 0, 0, 1, 2)),
        "unused": pick(between, _UNUSED if contract.nan_slots else _UNUSED[:3]),
    }
    if contract.strided:
        memory["q_layout"] = pick(between, ("contiguous", "contiguous", "fused", "padded"))
    if contract.padded_q:
        memory["q_padding"] = pick(between, (0, 0, 1, 3, 29))
    if contract.unaligned:
        memory["unaligned"] = pick(between, (False, False, True))
    if contract.strided or keys.get("pointers"):
        memory["layers"] = pick(between, [1] * 10 + [2, 3])
        memory["layer"] = between(0, memory["layers"] - 1)
    if keys.get("pointers"):
        return memory
    memory["first_page"] = pick(between, (0, 0, 1, 5))
    if contract.strided:
        memory["page_padding"] = pick(between, (0, 0, 0, 64))
        if keys["kind"] == "mla":
            memory["pools"] = pick(between, (1, 1, 2)) if keys["head_dim"] > keys["v_head_dim"] else 1
        elif keys["head_dim"] == keys["v_head_dim"]:
            memory["pools"] = pick(between, (2, 2, 1))
    return memory


def value_patterns(specialisation: Specialisation, longest: int) -> list[str]:
    """List the value patterns for a longest request of so many keys; repeats make one likelier."""
    telling = [pattern for feature in specialisation.features for pattern in feature.telling_values]
    patterns = [*_VALUES, *(_FOR_LONG_ROWS if longest > 250 else ()), *telling]
    if (specialisation.keys.get("sm_scale") or 0) > _LARGEST_SCALE_FOR_THEM:
        return [pattern for pattern in patterns if pattern not in _HUGE_SCORES]
    return patterns


def draw_values(between: Between, specialisation: Specialisation, longest: int) -> dict[str, Any]:
    """Draw the value pattern, its seed and the softmax scale. The longest request has `longest` keys."""
    keys = specialisation.keys
    values, focus = pick(between, value_patterns(specialisation, longest)), -1
    if values in ("needle", "census") and rarely(between, 2):
        focus = draw_length(between, max(1, longest), keys["page_size"]) - 1
    elif values in ("tally", "level") and rarely(between, 2):
        focus = 0
    scale = pick(between, (None, None, None, None, 0.1, 0.25, 0.02, 0.05 if values in _HUGE_SCORES else 1.0))
    return {"values": values, "focus": focus, "seed": between(0, 999), "sm_scale": scale}


def with_serving(between: Between, case: Case) -> Case:
    """Make the case the first step of a server, with drawn serving settings."""
    paged = case.kind == "paged"
    rotates = paged and not case.rope and case.qk_dim > 1 and between(0, 3) > 0
    serving = Serving(
        decode_steps=pick(between, [1, 1, 1, 2]),
        bias=paged and rarely(between, 3),
        rope=draw_rope(between, case.qk_dim) if rotates else None,
    )
    if paged and case.fp8_cache and rarely(between, 2):
        case = (
            replace(case, k_scale=_SATURATING) if rarely(between, 2) else replace(case, v_scale=_SATURATING)
        )
    return replace(case, serving=serving)


def draw_high_pages(between: Between, case: Case, limits: Limits) -> dict[str, Any]:
    """Sometimes move the pages across or past the id or the offset at which a narrow integer overflows."""
    if case.pointers:
        return {}
    pages = sum(-(-keys // case.page_size) for keys in case.kv_lens)
    below = pick(between, (0, pages // 2))
    if limits.vast_bytes and rarely(between, limits.vast_one_in):
        plain: dict[str, Any] = {"layers": 1, "layer": 0, "checks": ()}
        stride = page_elements(replace(case, **plain))
        page_bytes = cache_dtype(case).itemsize * stride * case.pools
        firsts = [-(-offset // stride) - below for offset in (2**31, 2**32)]
        firsts = [n for n in firsts if 0 < n * page_bytes < limits.vast_bytes and n < INT32_MAX // 2]
        if firsts:
            return plain | {"first_page": firsts[-1] if not rarely(between, 3) else firsts[0]}
    stride = page_elements(case)
    ids = [n for n in _HIGH_IDS if n * stride <= limits.skipped_elements]
    if ids and rarely(between, 2 if ids[-1] >= 2**15 else 6):
        return {"first_page": max(0, (ids[-1] if rarely(between, 2) else pick(between, ids)) - below)}
    return {}
