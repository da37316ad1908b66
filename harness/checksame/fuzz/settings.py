"""Draws all of a case but its requests and features. Settings are independent, so edge cases combine."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypedDict, TypeVar, cast

from checksame.attention.rotation import draw_rope
from checksame.backends import Contract
from checksame.basics.choices import Between, draw_length, pick, rarely
from checksame.basics.tensors import INT32_MAX
from checksame.fuzz.limits import Limits
from checksame.problem import Case, Serving
from checksame.problem.cache import cache_dtype, page_elements
from checksame.problem.case import (
    MLA_LATENT_DIM,
    MLA_ROPE_DIM,
    DType,
    Kind,
    Layout,
    PageOrder,
    QueryLayout,
    Unused,
    Values,
)

_T = TypeVar("_T")
_PAGE_SIZES = (16, 16, 16, 1, 1, 1, 2, 4, 8, 32, 32, 64, 64, 128, 128, 256, 3, 5, 7, 17, 24, 48, 512, 1024)
_COMMON_DIMS = ((64, 64), (128, 128), (128, 128))
_GROUPS = (1, 1, 1, 2, 2, 2, 4, 4, 8, 8, 3, 3, 5, 6, 7, 7, 9, 10, 12, 16, 24, 32)
_KV_HEADS = (1, 1, 1, 2, 2, 2, 3, 4, 5, 8, 16, 32)
_MLA_HEADS = (16, 16, 1, 2, 4, 8, 32, 64, 128, 3, 20, 40, 65, 96)
_SATURATING = 0.005  # a scale under which new keys pass the range of fp8
_VALUES = (
    *("normal", "normal", "normal", "normal", "sharp", "sharp", "flat", "flat", "offset", "offset"),
    *("outliers", "shifted", "level", "level", "needle", "needle", "census", "tally", "tally"),
)
_FOR_LONG_ROWS = ("offset",) * 5 + ("tally", "tally", "flat")  # sums that drift, and keys that weigh little
_PAGE_ORDERS: tuple[PageOrder, ...] = (
    *("consecutive", "consecutive", "shuffled", "shuffled", "shuffled", "shuffled", "reversed", "swapped"),
)
_UNUSED: tuple[Unused, ...] = ("zeros", "noise", "large", "inf", "nan", "nan")
_Q_LAYOUTS: tuple[QueryLayout, ...] = ("contiguous", "contiguous", "fused", "padded")
_HIGH_IDS = (2**7, 2**8, 2**8, 2**10, 2**11, 2**12, 2**15, 2**16, 2**16)


class Heads(TypedDict):
    kind: Kind
    q_heads: int
    kv_heads: int
    head_dim: int
    v_head_dim: int


class Memory(TypedDict, total=False):
    page_order: PageOrder
    page_gap: int
    unused: Unused
    q_layout: QueryLayout
    layers: int
    layer: int
    pointers: bool
    layout: Layout
    first_page: int
    page_padding: int
    pools: int


class Arithmetic(TypedDict):
    values: Values
    dtype: DType
    causal: bool
    splits: int
    seed: int
    focus: int
    sm_scale: float | None


def declared(contract: Contract, **choices: _T) -> list[_T]:
    """Return the values of those keywords whose flag the contract has."""
    return [value for feature, value in choices.items() if getattr(contract, feature)]


def kinds(contract: Contract) -> list[Kind]:
    paged = contract.paged and bool(contract.head_dims) and (contract.nhd or contract.hnd)
    paged &= contract.groups is None or bool(contract.groups)
    found: list[Kind] = ["paged"] * 4 if paged else []
    return [*found, "mla"] if contract.mla and contract.nhd else found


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


def draw_heads(between: Between, contract: Contract, kind: Kind, most: int) -> Heads:
    """Draw head counts and dims, with at most `most` query heads if the contract allows so few."""
    if kind == "mla":
        dim = MLA_LATENT_DIM + MLA_ROPE_DIM
        q_heads = pick(between, [n for n in _MLA_HEADS if n <= max(1, most // 4)])
        return Heads(kind=kind, q_heads=q_heads, kv_heads=1, head_dim=dim, v_head_dim=MLA_LATENT_DIM)
    pairs = sorted(contract.dim_pairs)
    common = [pair for pair in _COMMON_DIMS if pair in pairs]
    qk_dim, v_dim = pick(between, common if common and len(pairs) > 2 and not rarely(between, 2) else pairs)
    groups = _GROUPS if contract.groups is None else sorted(contract.groups)
    several = most >= 4 and rarely(between, 2)  # a wrong mapping needs groups and several KV heads
    group = pick(between, [n for n in groups if n <= most // (1 + several)] or groups[:1])
    if contract.groups is None and rarely(between, 16):
        group = between(1, max(1, min(most, 72)))
    kv_heads = pick(between, [n for n in _KV_HEADS if several < n <= most // group] or [1])
    return Heads(kind=kind, q_heads=group * kv_heads, kv_heads=kv_heads, head_dim=qk_dim, v_head_dim=v_dim)


def with_serving(between: Between, case: Case) -> Case:
    """Make the case the first step of a server, with drawn serving settings."""
    paged = case.kind == "paged"
    rotates = paged and not case.rope and case.qk_dim > 1 and between(0, 3) > 0
    serving = Serving(
        decode_steps=pick(between, [1, 1, 1, 2]),
        bias=paged and rarely(between, 3),
        rope=draw_rope(between, case.qk_dim) if rotates else None,
    )
    if case.fp8_cache and rarely(between, 2):
        case = (
            replace(case, k_scale=_SATURATING) if rarely(between, 2) else replace(case, v_scale=_SATURATING)
        )
    return replace(case, serving=serving)


def draw_memory(between: Between, contract: Contract, kind: Kind, equal_dims: bool) -> Memory:
    """Draw how the pages and the queries lie in memory."""
    memory = Memory(
        page_order=pick(between, _PAGE_ORDERS),
        page_gap=pick(between, [0, 0, 0, 0, 0, 1, 2]),
        unused=pick(between, _UNUSED if contract.nan_slots else _UNUSED[:3]),
    )
    if contract.strided:
        memory["q_layout"] = pick(between, _Q_LAYOUTS)
    layers = pick(between, [1] * 10 + [2, 3])
    layered = Memory(layers=layers, layer=between(0, layers - 1))
    if kind == "paged":
        if contract.pointers and contract.hnd and equal_dims and rarely(between, 10):
            return memory | layered | Memory(pointers=True, layout="HND")
        layouts: list[Layout] = declared(contract, nhd="NHD", hnd="HND")
        memory["layout"] = pick(between, layouts)
    memory["first_page"] = pick(between, [0, 0, 1, 5])
    if contract.strided:
        memory |= layered | Memory(page_padding=pick(between, [0, 0, 0, 0, 64]))
        if kind == "mla" or equal_dims:
            memory["pools"] = pick(between, [1, 1, 2] if kind == "mla" else [2, 2, 1])
    return memory


def draw_arithmetic(
    between: Between, contract: Contract, keys: int, page_size: int, more_values: Sequence[str]
) -> Arithmetic:
    """Draw the values and what is computed on them. `more_values` makes some value patterns likelier."""
    values = cast(Values, pick(between, [*_VALUES, *(_FOR_LONG_ROWS if keys > 250 else ()), *more_values]))
    dtype = cast(DType, pick(between, list(contract.dtypes)))
    causal = pick(between, declared(contract, causal=True, non_causal=False))
    splits, seed, focus = pick(between, [0, 0, 0, 0, 1, 2, 3, 7]), between(0, 999), -1
    if values in ("needle", "census") and rarely(between, 2):
        focus = draw_length(between, max(1, keys), page_size) - 1
    elif values in ("tally", "level") and rarely(between, 2):
        focus = 0
    # Shifted scores times 1 would not fit the 16 bits that some right kernels keep them in.
    largest = 0.05 if values in ("shifted", "level") else 1.0
    scale = pick(between, [None, None, None, None, 0.1, 0.25, 0.02, largest])
    return Arithmetic(
        values=values, dtype=dtype, causal=causal, splits=splits, seed=seed, focus=focus, sm_scale=scale
    )


def with_high_pages(between: Between, case: Case, limits: Limits) -> Case:
    """Sometimes move the pages across or past the id or the offset at which a narrow integer overflows."""
    if case.pointers:
        return case
    pages = sum(-(-keys // case.page_size) for keys in case.kv_lens)
    below = pick(between, (0, pages // 2))
    if limits.vast_bytes and rarely(between, limits.vast_one_in):
        flat = replace(case, layers=1, layer=0, checks=())
        stride = page_elements(flat)
        page_bytes = cache_dtype(case).itemsize * stride * case.pools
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
