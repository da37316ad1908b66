"""All of a case but its requests. Each setting is drawn apart from the others, so a case has many edges."""

from collections.abc import Collection
from dataclasses import replace
from itertools import combinations
from typing import Any, TypeVar

from checksame.backends import Contract
from checksame.fuzz.choosing import Between, pick, rarely
from checksame.fuzz.lengths import draw_length
from checksame.fuzz.limits import Limits
from checksame.problem import Case, Request, Rope, Serving
from checksame.problem.cache import page_elements
from checksame.problem.case import INT32_MAX, MLA_LATENT_DIM, MLA_ROPE_DIM, OPTIONS

_T = TypeVar("_T")
_PAGE_SIZES = (16, 16, 16, 1, 1, 1, 2, 4, 8, 32, 32, 64, 64, 128, 128, 256, 3, 5, 7, 17, 24, 48, 512, 1024)
_COMMON_DIMS = ((64, 64), (128, 128), (128, 128))
_GROUPS = (1, 1, 1, 2, 2, 2, 4, 4, 8, 8, 3, 3, 5, 6, 7, 7, 9, 10, 12, 16, 24, 32)
_KV_HEADS = (1, 1, 1, 2, 2, 2, 3, 4, 5, 8, 16, 32)
_MLA_HEADS = (16, 16, 1, 2, 4, 8, 32, 64, 128, 3, 20, 40, 65, 96)
_SCALES = (1.0, 0.5, 0.5, 0.3, 0.3, 0.037, 2.5, 2.5)
_SATURATING = 0.005  # a scale under which new keys pass the range of fp8
_VALUES = (
    *("normal", "normal", "normal", "normal", "sharp", "sharp", "flat", "flat", "offset", "offset"),
    *("outliers", "shifted", "level", "level", "needle", "needle", "census", "tally", "tally"),
)
_FOR_LONG_ROWS = ("offset",) * 5 + ("tally", "tally", "flat")  # sums that drift, and keys that weigh little
_FOR_A_CAP = ("sharp", "sharp", "shifted") * 2  # scores that reach it, and that lie far beyond it
_HIGH_IDS = (2**7, 2**8, 2**8, 2**10, 2**11, 2**12, 2**15, 2**16, 2**16)


def declared(contract: Contract, **choices: _T) -> list[_T]:
    """The values of those keywords that the contract has as features."""
    return [value for feature, value in choices.items() if getattr(contract, feature)]


def kinds(contract: Contract) -> list[str]:
    paged = contract.paged and bool(contract.head_dims) and (contract.nhd or contract.hnd)
    paged &= contract.groups is None or bool(contract.groups)
    return ["paged"] * 4 * paged + ["mla"] * (contract.mla and contract.nhd)


def page_sizes(contract: Contract, largest: int) -> list[int]:
    if contract.page_sizes is not None:
        return [size for size in contract.page_sizes if contract.serves_page_size(size)]
    usual = [size for size in _PAGE_SIZES if size <= largest and contract.serves_page_size(size)]
    return usual or [contract.page_multiple]


def draw_page_size(between: Between, contract: Contract, limits: Limits) -> int:
    if contract.page_sizes is None and rarely(between, 10):
        return contract.page_multiple * between(
            1, max(1, min(limits.page_size, 130) // contract.page_multiple)
        )
    return pick(between, page_sizes(contract, limits.page_size))


def draw_heads(between: Between, contract: Contract, kind: str, most: int) -> dict[str, Any]:
    """At most so many query heads, if the contract allows as few."""
    if kind == "mla":
        dims = {"head_dim": MLA_LATENT_DIM + MLA_ROPE_DIM, "v_head_dim": MLA_LATENT_DIM}
        q_heads = pick(between, [n for n in _MLA_HEADS if n <= max(1, most // 4)])
        return {"kind": kind, "q_heads": q_heads, "kv_heads": 1, **dims}
    pairs = sorted(contract.dim_pairs)
    common = [pair for pair in _COMMON_DIMS if pair in pairs]
    qk_dim, v_dim = pick(between, common if common and len(pairs) > 2 and not rarely(between, 2) else pairs)
    groups = _GROUPS if contract.groups is None else sorted(contract.groups)
    several = most >= 4 and rarely(between, 2)  # a wrong mapping needs groups and several KV heads
    group = pick(between, [n for n in groups if n <= most // (1 + several)] or groups[:1])
    if contract.groups is None and rarely(between, 16):
        group = between(1, max(1, min(most, 72)))
    kv_heads = pick(between, [n for n in _KV_HEADS if several < n <= most // group] or [1])
    heads = {"q_heads": group * kv_heads, "kv_heads": kv_heads}
    return {"kind": kind, **heads, "head_dim": qk_dim, "v_head_dim": v_dim}


def choose_options(between: Between, contract: Contract, at_once: int, longest: Request) -> list[str]:
    offered = [name for name in ("window", *OPTIONS) if getattr(contract, name)]  # a window has most edges
    count = min(pick(between, [0, 0, 0, 0, 1, 1, 1, 2, 2, at_once]), at_once)
    chosen = ["window"] if at_once and contract.window and longest.queries > 64 and rarely(between, 2) else []
    while len(chosen) < count and (left := [name for name in offered if name not in chosen]):
        chosen.append(pick(between, left))
    return chosen


def _window(between: Between, longest: Request, page_size: int) -> int:
    """Either its width or its first key lies at an edge; or it just covers all keys."""
    keys = max(1, longest.keys)
    way = pick(between, ("width", "width", "narrow", "narrow", "start", "start", "page", "page", "all"))
    if way == "page":  # the first row's window begins with a page, or with the slot beside that
        context = max(1, keys - longest.queries)
        first = page_size * between(1, max(1, context // page_size)) + pick(between, (0, 0, 0, 1, -1))
        return max(0, context - first)
    if way == "start":
        context = max(1, keys - longest.queries)
        return context - draw_length(between, context, page_size)
    if way == "all":
        return max(0, keys - between(0, 2))
    return draw_length(between, keys // (2 if way == "width" else 8) + 1, page_size) - pick(between, (1, 0))


def _rope(between: Between, dim: int) -> Rope:
    return Rope(
        base=pick(between, [1e4, 5e5, 1e6]),
        scale=pick(between, [1.0, 4.0, 2.5]),
        dim=pick(between, [None, None, None, dim // 4 * 2 or None]) if dim % 2 == 0 else dim - 1,
        interleaved=rarely(between, 4),
    )


def with_serving(between: Between, case: Case) -> Case:
    """The case as a server's first step."""
    paged = case.kind == "paged"
    rotates = paged and not case.rope and case.qk_dim > 1 and between(0, 3) > 0
    serving = Serving(
        decode_steps=pick(between, [1, 1, 1, 2]),
        bias=paged and rarely(between, 3),
        rope=_rope(between, case.qk_dim) if rotates else None,
    )
    if case.fp8_cache and rarely(between, 2):
        case = (
            replace(case, k_scale=_SATURATING) if rarely(between, 2) else replace(case, v_scale=_SATURATING)
        )
    return replace(case, serving=serving)


def option_pairs(contract: Contract) -> list[tuple[str, ...]]:
    offered = [name for name in OPTIONS if getattr(contract, name) and "paged" in kinds(contract)]
    return list(combinations(offered, 2))


def draw_options(
    between: Between, chosen: Collection[str], dim: int, longest: Request, page_size: int
) -> dict[str, Any]:
    fields: dict[str, Any] = {"sinks": "sinks" in chosen}
    if "window" in chosen:
        fields["window_left"] = _window(between, longest, page_size)
    if "soft_cap" in chosen:
        fields["logits_soft_cap"] = pick(between, [30.0, 50.0, 5.0, 5.0, 1.0, 2.0])
    if "rope" in chosen:
        fields["rope"] = _rope(between, dim)
    if "fp8_cache" in chosen:
        fields |= {"fp8_cache": True, "k_scale": pick(between, _SCALES), "v_scale": pick(between, _SCALES)}
    if "fp8_out" in chosen:
        fields |= {"fp8_out": True, "out_scale": pick(between, [1.0, 0.7, 20.0, 500.0])}
    return fields


def draw_memory(between: Between, contract: Contract, kind: str, equal_dims: bool) -> dict[str, Any]:
    """How pages and queries lie."""
    fields: dict[str, Any] = {
        "page_order": pick(between, ["consecutive"] * 2 + ["shuffled"] * 4 + ["reversed", "swapped"]),
        "page_gap": pick(between, [0, 0, 0, 0, 0, 1, 2]),
        "unused": pick(between, ["zeros", "noise", "large", *["inf", "nan", "nan"] * contract.nan_slots]),
    }
    if contract.strided:
        fields["q_layout"] = pick(between, ["contiguous", "contiguous", "fused", "padded"])
    layers = pick(between, [1] * 10 + [2, 3])
    layered = {"layers": layers, "layer": between(0, layers - 1)}
    if kind == "paged":
        if contract.pointers and contract.hnd and equal_dims and rarely(between, 10):
            return fields | layered | {"pointers": True, "layout": "HND"}
        fields["layout"] = pick(between, declared(contract, nhd="NHD", hnd="HND"))
    fields["first_page"] = pick(between, [0, 0, 1, 5])
    if contract.strided:
        fields |= layered | {"page_padding": pick(between, [0, 0, 0, 0, 64])}
        if kind == "mla" or equal_dims:
            fields["pools"] = pick(between, [1, 1, 2] if kind == "mla" else [2, 2, 1])
    return fields


def draw_arithmetic(
    between: Between, contract: Contract, keys: int, page_size: int, capped: bool
) -> dict[str, Any]:
    values = pick(between, _VALUES + _FOR_LONG_ROWS * (keys > 250) + _FOR_A_CAP * capped)
    fields = {
        "values": values,
        "dtype": pick(between, list(contract.dtypes)),
        "causal": pick(between, declared(contract, causal=True, non_causal=False)),
        "splits": pick(between, [0, 0, 0, 0, 1, 2, 3, 7]),
        "seed": between(0, 999),
    }
    # Shifted scores times 1 would not fit the 16 bits that some right kernels keep them in.
    scales = [None, None, None, None, 0.1, 0.25, 0.02, 0.05 if values in ("shifted", "level") else 1.0]
    if values in ("needle", "census") and rarely(between, 2):
        fields["focus"] = draw_length(between, max(1, keys), page_size) - 1
    elif values in ("tally", "level") and rarely(between, 2):
        fields["focus"] = 0
    return fields | {"sm_scale": pick(between, scales)}


def with_high_pages(between: Between, case: Case, limits: Limits) -> Case:
    """At times the pages straddle or pass the id or the offset at which a narrow integer wraps."""
    if case.pointers:
        return case
    pages = sum(-(-keys // case.page_size) for keys in case.kv_lens)
    below = pick(between, (0, pages // 2))
    if limits.vast_bytes and rarely(between, limits.vast_one_in):
        flat = replace(case, layers=1, layer=0, checks=())
        stride = page_elements(flat)
        page_bytes = (1 if case.fp8_cache else 2) * stride * case.pools
        firsts = [-(-offset // stride) - below for offset in (2**31, 2**32)]
        firsts = [n for n in firsts if 0 < n * page_bytes < limits.vast_bytes and n < INT32_MAX // 2]
        if firsts:
            return replace(flat, first_page=firsts[-1] if not rarely(between, 3) else firsts[0])
    ids = [n for n in _HIGH_IDS if n * page_elements(case) <= limits.skipped_elements]
    if ids and rarely(between, 2 if ids[-1] >= 2**15 else 6):
        return replace(
            case, first_page=max(0, (ids[-1] if rarely(between, 2) else pick(between, ids)) - below)
        )
    return case
