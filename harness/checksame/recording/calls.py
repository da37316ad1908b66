"""Cuts an engine's attention call down to what is live: its real query rows, and the pages that it uses."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from checksame.attention.stored import channels_of, unpacked, unpacked_pages
from checksame.basics.tensors import bits
from checksame.errors import ChecksameError

Part = Tensor | tuple[Tensor, Tensor]  # in MLA, a pair
_MLA_ROPE_DIM = 64
_TABLES = "kv_indptr, kv_indices and kv_last_page_len (or kv_lens), or block_table and kv_lens"


def live_inputs(
    q: Part, k: Part, v: Tensor | None, layout: str, whole_cache: bool, table: Mapping[str, Any]
) -> dict[str, Tensor]:
    """Return a call's live tensors by their names in a dump.

    The page table is kept as it is, faults included, for `replay` to judge.
    """
    given = {name: _integers(name, value) for name, value in table.items() if value is not None}
    paged = bool(given.keys() & {"kv_indices", "block_table"})
    queries, caches = _named_parts(q, k, v, paged)
    if layout.upper() not in ("NHD", "HND"):
        raise ChecksameError(f"layout is {layout!r}; use NHD or HND")
    if layout.upper() == "HND" and v is not None:
        caches = {name: cache.transpose(-3, -2) for name, cache in caches.items()}
    rows, size = len(next(iter(queries.values()))), len(next(iter(caches.values())))
    found = _page_table(given, next(iter(caches.values())).shape[1]) if paged else _spans(given, size)
    found["qo_indptr"] = _qo_indptr(given, len(found["kv_indptr"]) - 1, rows)
    if paged:
        used = found["kv_indices"].unique()
        found["page_ids"] = ids = torch.arange(size) if whole_cache else used[(used >= 0) & (used < size)]
        caches = {name: bits(x)[ids.to(x.device)].view(x.dtype) for name, x in caches.items()}
    else:
        caches = {name: cache[: int(found["kv_indptr"][-1])] for name, cache in caches.items()}
    return {**found, **{name: x[: int(found["qo_indptr"][-1])] for name, x in queries.items()}, **caches}


def live_unpacked(
    q: Part, k: Part, v: Tensor | None, scales: tuple[Any, Any], cache_format: str, *cutting: Any
) -> dict[str, Tensor]:
    """Like `live_inputs`, for a packed cache. Its live pages are recorded as the float32 values they hold."""
    if not isinstance(k, Tensor):
        raise ChecksameError(f"a cache in {cache_format} is one tensor")
    if v is None:
        dims = [half.shape[-1] for half in _halves(q)]
        found = live_inputs(q, (k, k[..., :0]), None, *cutting)
        values = unpacked_pages("the cache", found["ckv"], sum(dims), cache_format)[:, :, None]
        return found | dict(zip(("ckv", "k_pe"), values.split(dims, dim=-1), strict=True))
    if not all(isinstance(x, Tensor) for x in (q, *scales)):
        raise ChecksameError(f"a cache in {cache_format} needs k_scales and v_scales")
    found = live_inputs(q, k, v, *cutting)
    k_scales, v_scales = (x[..., None] if x.ndim < k.ndim else x for x in scales)
    own = live_inputs(q, k_scales, v_scales, *cutting)
    dims = [found["q"].shape[-1], channels_of(v, cache_format)]
    return found | {
        h: unpacked(h, found[h], own[h], dim, cache_format) for h, dim in zip("kv", dims, strict=True)
    }


def _integers(name: str, value: Any) -> Tensor:
    tensor = torch.as_tensor(value).detach().cpu()
    if tensor.is_floating_point() and tensor.numel():
        raise ChecksameError(f"{name} is {tensor.dtype}; it must hold integers")
    return tensor.long() if name == "block_table" else tensor.long().flatten()


def _named_parts(
    q: Part, k: Part, v: Tensor | None, paged: bool
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    axes = 4 if paged else 3
    if v is None:
        q_nope, q_pe = _halves(q)
        ckv, k_pe = (half.unsqueeze(-2) if half.ndim == axes - 1 else half for half in _halves(k))
        queries, caches = {"q_nope": q_nope, "q_pe": q_pe}, {"ckv": ckv, "k_pe": k_pe}
    elif isinstance(q, Tensor) and isinstance(k, Tensor):
        queries, caches = {"q": q}, {"k": k, "v": v}
    else:
        raise ChecksameError("q and k are pairs only in MLA, which takes no v")
    for name, tensor in queries.items():
        if tensor.ndim != 3:
            raise ChecksameError(f"{name} has the shape {list(tensor.shape)}; expected [tokens, heads, dim]")
    for name, tensor in caches.items():
        if tensor.ndim != axes:
            wanted = (
                "[pages, page_size, kv_heads, dim]" if paged else "[keys, kv_heads, dim], or a page table"
            )
            raise ChecksameError(f"{name} has the shape {list(tensor.shape)}; expected {wanted}")
    return queries, caches


def _halves(part: Part) -> tuple[Tensor, Tensor]:
    return (part[..., :-_MLA_ROPE_DIM], part[..., -_MLA_ROPE_DIM:]) if isinstance(part, Tensor) else part


def _starts(lengths: Tensor) -> Tensor:
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])


def _page_table(given: dict[str, Tensor], page_size: int) -> dict[str, Tensor]:
    if {"block_table", "kv_lens"} <= given.keys():
        lengths, rows = given["kv_lens"], torch.atleast_2d(given["block_table"])
        rows = rows[: len(lengths)]
        live = torch.arange(rows.shape[1]) * page_size < lengths[: len(rows), None]
        return {"kv_indptr": _starts(live.sum(1)), "kv_indices": rows[live], "kv_lens": lengths}
    length = "kv_last_page_len" if "kv_last_page_len" in given else "kv_lens"
    if not {"kv_indptr", "kv_indices", length} <= given.keys() or not len(given["kv_indptr"]):
        raise ChecksameError(f"a page table is {_TABLES}")
    indices = given["kv_indices"][: int(given["kv_indptr"].max())]  # a buffer's tail holds anything
    return {"kv_indptr": given["kv_indptr"], "kv_indices": indices, length: given[length]}


def _spans(given: dict[str, Tensor], keys: int) -> dict[str, Tensor]:
    if "kv_indptr" in given:
        return {"kv_indptr": given["kv_indptr"]}
    return {"kv_indptr": _starts(given.get("kv_lens", torch.tensor([keys])))}


def _qo_indptr(given: dict[str, Tensor], requests: int, rows: int) -> Tensor:
    if "qo_indptr" in given:
        return given["qo_indptr"]
    if "qo_lens" in given:
        return _starts(given["qo_lens"])
    if requests not in (1, rows):
        raise ChecksameError(f"q has {rows} rows for {requests} requests: give qo_indptr or qo_lens")
    return torch.tensor([0, rows]) if requests == 1 else torch.arange(rows + 1)
