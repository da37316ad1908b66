"""Strategies for whole cases. They construct only what a contract declares; simplest choices come first."""

from collections.abc import Sequence
from typing import Any, TypeVar, get_args

from hypothesis import strategies as st

from checksame.backends import Contract
from checksame.checks.table import OPTIONAL
from checksame.fuzz.choosing import between, pick, rarely
from checksame.fuzz.lengths import draw_length, draw_requests, fit
from checksame.fuzz.limits import Limits
from checksame.problem import Case, Rope
from checksame.problem.case import MLA_LATENT_DIM, MLA_ROPE_DIM, OPTIONS, Values

_T = TypeVar("_T")
_PAGE_SIZES = (16, 1, 2, 4, 8, 32, 64, 128, 256, 3, 5, 7, 17, 24, 48, 100, 512, 1024)
_GROUPS = (1, 2, 4, 8, 3, 5, 6, 7, 9, 10, 12, 16, 24, 32)
_MLA_HEADS = (16, 1, 2, 4, 8, 32, 64, 128, 3, 20, 40, 65, 96)
_PARTS_OF_THE_LIMITS = (8, 8, 8, 8, 4, 4, 1)  # most faults show in small cases, which cost less
_SCALES = (1.0, 0.5, 0.3, 0.037, 2.5)


def _declared(contract: Contract, **choices: _T) -> list[_T]:
    """The values of those keywords that the contract has as features."""
    return [value for feature, value in choices.items() if getattr(contract, feature)]


def _kinds(contract: Contract) -> list[str]:
    paged = contract.paged and bool(contract.head_dims) and (contract.nhd or contract.hnd)
    paged &= contract.groups is None or bool(contract.groups)
    return ["paged"] * 3 * paged + ["mla"] * (contract.mla and contract.nhd)


def _page_sizes(contract: Contract, largest: int) -> Sequence[int]:
    if contract.page_sizes is not None:
        return [size for size in contract.page_sizes if contract.serves_page_size(size)]
    usual = [size for size in _PAGE_SIZES if size <= largest and contract.serves_page_size(size)]
    return usual or [contract.page_multiple]


def admits_cases(contract: Contract) -> bool:
    masks = contract.causal or contract.non_causal
    return bool(_kinds(contract) and contract.dtypes and _page_sizes(contract, 1) and masks)


def _heads(draw: st.DrawFn, contract: Contract, kind: str) -> dict[str, Any]:
    if kind == "mla":
        dims = {"head_dim": MLA_LATENT_DIM + MLA_ROPE_DIM, "v_head_dim": MLA_LATENT_DIM}
        return {"q_heads": pick(draw, _MLA_HEADS), "kv_heads": 1, **dims}
    qk_dim, v_dim = pick(draw, sorted(contract.dim_pairs))
    group = pick(draw, _GROUPS if contract.groups is None else sorted(contract.groups))
    kv_heads = pick(draw, [1, 2, 2, 3, 4, 8] if group <= 8 else [1, 2, 3])
    return {"q_heads": group * kv_heads, "kv_heads": kv_heads, "head_dim": qk_dim, "v_head_dim": v_dim}


def _options(draw: st.DrawFn, contract: Contract, at_once: int, head_dim: int, keys: int) -> dict[str, Any]:
    offered = [name for name in OPTIONS if getattr(contract, name)]
    count = min(pick(draw, [0, 0, 0, 1, 1, 2, at_once]), at_once) if offered else 0
    chosen = {pick(draw, offered) for _ in range(count)}
    fields: dict[str, Any] = {"sinks": "sinks" in chosen}
    if "window" in chosen:
        fields["window_left"] = draw_length(draw, keys + 2) - 1
    if "soft_cap" in chosen:
        fields["logits_soft_cap"] = pick(draw, [30.0, 50.0, 5.0, 1.0])
    if "rope" in chosen:
        fields["rope"] = Rope(
            base=pick(draw, [1e4, 5e5, 1e6]),
            scale=pick(draw, [1.0, 4.0, 2.5]),
            dim=pick(draw, [None, None, None, head_dim // 4 * 2]),
            interleaved=rarely(draw, 4),
        )
    if "fp8_cache" in chosen:
        fields |= {"fp8_cache": True, "k_scale": pick(draw, _SCALES), "v_scale": pick(draw, _SCALES)}
    if "fp8_out" in chosen:
        fields |= {"fp8_out": True, "out_scale": pick(draw, [1.0, 0.7, 20.0, 500.0])}
    return fields


def _memory(draw: st.DrawFn, contract: Contract, kind: str, equal_dims: bool) -> dict[str, Any]:
    """How pages and queries lie."""
    fields: dict[str, Any] = {
        "page_order": pick(draw, ["consecutive", "shuffled", "shuffled", "reversed"]),
        "page_gap": pick(draw, [0, 0, 0, 1, 2]),
        "unused": pick(draw, ["zeros", "noise", "large", *["inf", "nan"] * contract.nan_slots]),
    }
    if contract.strided:
        fields["q_layout"] = pick(draw, ["contiguous", "contiguous", "fused", "padded"])
    layers = pick(draw, [1, 1, 1, 1, 2, 3])
    layered = {"layers": layers, "layer": between(draw, 0, layers - 1)}
    if kind == "paged":
        if contract.pointers and contract.hnd and equal_dims and rarely(draw, 8):
            return fields | layered | {"pointers": True, "layout": "HND"}
        fields["layout"] = pick(draw, _declared(contract, nhd="NHD", hnd="HND"))
    fields["first_page"] = pick(draw, [0, 0, 1, 5])
    if contract.strided:
        fields |= layered | {"page_padding": pick(draw, [0, 0, 0, 0, 64])}
        if kind == "mla" or equal_dims:
            fields["pools"] = pick(draw, [1, 1, 2] if kind == "mla" else [2, 1])
    return fields


@st.composite
def cases(
    draw: st.DrawFn,
    *,
    contract: Contract | None = None,
    limits: Limits | None = None,
    options_at_once: int = 2,
) -> Case:
    """Cases within the contract (by default an undecorated function's), apart from what it `declines`."""
    contract, limits = contract or Contract(), limits or Limits()
    if not admits_cases(contract):
        raise ValueError(f"contract={contract} admits no case")
    kind = pick(draw, _kinds(contract))
    page_size = pick(draw, _page_sizes(contract, limits.page_size))
    fields = _heads(draw, contract, kind)
    qk_dim, v_dim, q_heads = fields["head_dim"], fields["v_head_dim"], fields["q_heads"]
    part = pick(draw, _PARTS_OF_THE_LIMITS)
    requests = fit(
        draw_requests(draw, contract, limits, page_size),
        pairs=limits.flops / part / (2 * q_heads * (qk_dim + v_dim)),
        keys=limits.elements // part // (fields["kv_heads"] * qk_dim),
        queries=max(4, limits.elements // 2 // part // (q_heads * qk_dim)),
    )
    # Each request takes a whole page, however short it is.
    most = max(8, 8 * limits.elements // part // (page_size * fields["kv_heads"] * qk_dim))
    requests = requests[:most]
    longest = max(request.keys for request in requests)
    if kind == "paged":
        fields |= _options(draw, contract, options_at_once, qk_dim, longest)
    fields |= _memory(draw, contract, kind, qk_dim == v_dim)
    fields["values"] = pick(draw, ["normal", "normal", *get_args(Values)])
    if fields["values"] in ("needle", "census") and rarely(draw, 2):
        fields["focus"] = draw_length(draw, max(1, longest), page_size) - 1
    fields |= {"kind": kind, "dtype": pick(draw, list(contract.dtypes))}
    return Case(
        requests,
        page_size=page_size,
        causal=pick(draw, _declared(contract, causal=True, non_causal=False)),
        sm_scale=pick(draw, [None, None, None, 0.1, 0.25, 0.02]),
        splits=pick(draw, [0, 0, 0, 0, 1, 2, 3, 7]),
        checks=pick(draw, [(), (), *((name,) for name in OPTIONAL)]),
        seed=between(draw, 0, 999),
        **fields,
    )
