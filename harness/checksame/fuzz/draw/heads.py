"""Draws the geometry of a specialisation: its kind, head counts and head dims."""

from typing import Any, Literal

from checksame.backends import Contract
from checksame.basics.choices import Between, pick, rarely
from checksame.fuzz.draw.space import Space
from checksame.problem.case import Kind

# "few" leaves room for long requests, "model" is a well-known model's, and "odd" is a large, odd group.
Style = Literal["few", "some", "many", "model", "odd"]
STYLES: list[Style] = ["few", "few", "some", "some", "some", "some", "some", "many", "many"]
STYLES += ["model", "model", "model", "odd"]

_MOST_HEADS = {"few": (1, 2, 2, 4), "some": (4, 8, 8, 16), "many": (16, 32, 32, 64, 128)}
_COMMON_DIMS = ((64, 64), (128, 128), (128, 128))
_GROUPS = (1, 1, 1, 2, 2, 2, 4, 4, 8, 8, 3, 3, 5, 6, 7, 7, 9, 10, 12, 16, 24, 32)
_ODD_GROUPS = (17, 20, 24, 33, 40, 71, 18, 29, 65)  # past a tile of 16 rows, and no multiple of it
_KV_HEADS = (1, 1, 1, 2, 2, 2, 3, 4, 5, 8, 16, 32)
_MLA_HEADS = (16, 16, 1, 2, 4, 8, 32, 64, 128, 3, 20, 40, 65, 96)


def draw_geometry(between: Between, space: Space, kind: Kind, style: Style) -> dict[str, Any]:
    """Draw the keys `kind`, `q_heads`, `kv_heads`, `head_dim` and `v_head_dim` of a case."""
    most = pick(between, _MOST_HEADS.get(style, _MOST_HEADS["many"]))
    if kind == "mla":
        dims = pick(between, list(space.contract.mla_dims))
        q_heads, kv_heads = pick(between, [n for n in _MLA_HEADS if n <= most]), 1
    else:
        dims = _draw_dims(between, space.contract)
        q_heads, kv_heads = _draw_heads(between, space.contract, style, most)
    if space.heads:
        q_heads, kv_heads = pick(between, space.heads)
    kv_heads = 1 if kind == "mla" else kv_heads
    return {
        "kind": kind,
        "q_heads": q_heads,
        "kv_heads": kv_heads,
        "head_dim": dims[0],
        "v_head_dim": dims[1],
    }


def _draw_dims(between: Between, contract: Contract) -> tuple[int, int]:
    pairs = sorted(contract.dim_pairs)
    common = [pair for pair in _COMMON_DIMS if pair in pairs]
    return pick(between, common if common and len(pairs) > 2 and rarely(between, 3) else pairs)


def _draw_heads(between: Between, contract: Contract, style: Style, most: int) -> tuple[int, int]:
    """Draw query and KV heads, with at most `most` query heads if the contract and the style allow so few."""
    if style == "odd" and contract.groups is None:
        group = between(17, 72) if rarely(between, 3) else pick(between, _ODD_GROUPS)
        kv_heads = pick(between, (2, 2, 2, 2, 2, 3, 1))
        return group * kv_heads, kv_heads
    groups = _GROUPS if contract.groups is None else sorted(contract.groups)
    several = most >= 4 and rarely(between, 2)  # a wrong mapping needs groups and several KV heads
    group = pick(between, [n for n in groups if n <= most // (1 + several)] or groups[:1])
    kv_heads = pick(between, [n for n in _KV_HEADS if several < n <= most // group] or [1])
    return group * kv_heads, kv_heads
