"""Assertions on a user's own tensors and page table. Nothing is assumed of the values."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from checksame.assertions.verdict import require_right, results
from checksame.attention import Shape
from checksame.attention.building import from_arguments
from checksame.attention.stored import (
    channels_of,
    formats_of,
    unpacked,
    unpacked_pages,
    with_one_scale,
    without_unlisted,
)
from checksame.backends import Contract
from checksame.basics.tensors import FP8, bits, ragged, widen
from checksame.errors import require
from checksame.judge.explain import Evidence, Paging
from checksame.page_tables import PageTable, PageTableError, validate
from checksame.problem import Tokens
from checksame.problem.describe import count
from checksame.reference import Precision, Rounding
from checksame.reference.call import describe_call

__tracebackhide__ = True
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_MOST_POOL_ELEMENTS = 2**25  # that hypotheses on other pages and unused slots get to see


def assert_paged_attention(
    out: Tensor | tuple[Tensor, Tensor],
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor | None,
    table: PageTable,
    *,
    causal: bool = True,
    sm_scale: float | None = None,
    layout: str = "NHD",
    lse: Tensor | None = None,
    lse_base: str | int = "e",
    lse_sinks: bool = True,
    precision: Precision = "fp32",
    strict: bool = False,
    k_scales: Tensor | None = None,
    v_scales: Tensor | None = None,
    **features: Any,
) -> float:
    """Like `assert_attention`, on q `[queries, q_heads, dim]` and caches `[pages, page_size, kv_heads, dim]`.

    In HND the caches' middle axes change places. Without `v_cache`, `k_cache` is one pool `[pages, 2, ...]`.
    `features` are named as a batch's attributes, such as `window_left`, `sinks` or `k_scale`.
    With a `cache_format` the caches hold its codes, and `k_scales` and `v_scales` are laid out like them.
    """
    if layout.upper() not in ("NHD", "HND"):
        raise ValueError(f"layout must be NHD or HND, not {layout!r}")
    if name := features.get("cache_format"):
        if v_cache is None:
            raise ValueError(f"a cache in {name} has a pool each for K and V; give v_cache")
        k_cache = unpacked("k", k_cache, k_scales, checked_tensor("q", q, 3).shape[2], name)
        v_cache = unpacked("v", v_cache, v_scales, channels_of(v_cache, name), name)
    elif k_scales is not None or v_scales is not None:
        raise ValueError("k_scales and v_scales need a cache_format")
    if v_cache is None:
        if checked_tensor("the one pool k_cache", k_cache, 5).shape[1] != 2:
            raise ValueError(f"without v_cache, k_cache must be [pages, 2, ...], not {list(k_cache.shape)}")
        k_cache, v_cache = k_cache.unbind(1)
    q, k, v = (
        checked_tensor("q", q, 3),
        checked_tensor("k_cache", k_cache, 4),
        checked_tensor("v_cache", v_cache, 4),
    )
    if layout.upper() == "HND":
        k, v = k.transpose(1, 2), v.transpose(1, 2)
    scale = q.shape[2] ** -0.5 if sm_scale is None else sm_scale
    contract = Contract(precision=precision, lse_base=lse_base, lse_sinks=lse_sinks)
    evidence = _evidence((out, lse), q, [k], v, table, scale, {"causal": causal, **features}, contract)
    return require_right(evidence, strict, describe_call(evidence, table.page_size))


def assert_mla_attention(
    out: Tensor | tuple[Tensor, Tensor],
    q_nope: Tensor,
    q_pe: Tensor,
    ckv: Tensor,
    k_pe: Any,
    table: PageTable,
    *,
    sm_scale: float,
    causal: bool = True,
    lse: Tensor | None = None,
    lse_base: str | int = "e",
    lse_sinks: bool = True,
    precision: Precision = "fp32",
    strict: bool = False,
    **features: Any,
) -> float:
    """Like `assert_attention`, on MLA's q `[queries, heads, dim]` and caches `[pages, page_size, dim]`.

    With a `cache_format`, `ckv` holds the tokens' bytes and `k_pe` is None.
    """
    if name := features.get("cache_format"):
        dims = [checked_tensor(what, x, 3).shape[2] for what, x in (("q_nope", q_nope), ("q_pe", q_pe))]
        ckv, k_pe = unpacked_pages("ckv", ckv, sum(dims), name).split(dims, dim=-1)
    named = {"q_nope": q_nope, "q_pe": q_pe, "ckv": ckv, "k_pe": k_pe}
    q_nope, q_pe, ckv, k_pe = (checked_tensor(name, tensor, 3) for name, tensor in named.items())
    if q_nope.shape[:2] != q_pe.shape[:2] or q_nope.shape[2] != ckv.shape[2]:
        shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in named.items())
        raise ValueError(f"these shapes do not fit: {shapes}")
    q, keys = (
        torch.cat([bits(q_nope), bits(q_pe.to(q_nope.dtype))], dim=-1).view(q_nope.dtype),
        [ckv[:, :, None], k_pe[:, :, None]],
    )
    contract = Contract(precision=precision, lse_base=lse_base, lse_sinks=lse_sinks)
    evidence = _evidence(
        (out, lse),
        q,
        keys,
        keys[0],
        table,
        sm_scale,
        {"causal": causal, **with_one_scale(features)},
        contract,
    )
    return require_right(evidence, strict, describe_call(evidence, table.page_size, mla=True))


def checked_tensor(name: str, value: Any, axes: int) -> Tensor:
    if not isinstance(value, Tensor) or value.ndim != axes:
        found = f"of shape {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise ValueError(f"{name} must be a tensor with {count(axes, 'axis', 'axes')}, not {found}")
    if value.dtype not in (*_DTYPES, FP8):
        raise ValueError(f"{name} is {value.dtype}; expected fp16, bf16, fp32 or e4m3, or a cache_format")
    return value.detach()


def _evidence(
    result: tuple[Any, Any],
    q: Tensor,
    keys: list[Tensor],
    v: Tensor,
    table: PageTable,
    scale: float,
    features: Mapping[str, Any],
    contract: Contract,
) -> Evidence:
    """Gather the live keys. `keys` are K's parts by channel, each [pages, page_size, kv_heads, dim]."""
    _check_fit(q, keys, v, table)
    qo_lens, kv_lens = table.qo_indptr.diff().tolist(), table.kv_lens().tolist()
    starts, indices = table.kv_indptr.cpu().numpy(), table.kv_indices.cpu().numpy()
    request, key = ragged(kv_lens)
    places = (indices[starts[request] + key // table.page_size], key % table.page_size)
    live = tuple(torch.from_numpy(np.asarray(part, np.int64)).to(v.device) for part in places)
    live_k = torch.cat([bits(part)[live] for part in keys], dim=-1).view(v.dtype).to(q.device)
    live_v = bits(v)[live].view(v.dtype).to(q.device)
    evidence = evidence_of(result, q, live_k, live_v, qo_lens, kv_lens, scale, features, contract)

    paging = Paging(table.page_size, [part.tolist() for part in np.split(indices, starts[1:])[:-1]])
    if sum(part.numel() for part in keys) <= _MOST_POOL_ELEMENTS:
        k = torch.cat([bits(part) for part in keys], dim=-1).view(v.dtype)
        paging = Paging(paging.page_size, paging.pages, k.to(q.device), v.to(q.device))
    return replace(evidence, paging=paging)


def evidence_of(
    result: tuple[Any, Any],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qo_lens: list[int],
    kv_lens: list[int],
    scale: float,
    features: Mapping[str, Any],
    contract: Contract,
) -> Evidence:
    """Describe a call on the requests' own keys, [keys, kv_heads, dim], together with its (out, lse)."""
    require(len(q), "no request has a query, so there is nothing to compare")
    heads = f"q_heads ({q.shape[1]}) must be a multiple of kv_heads ({v.shape[1]})"
    require(v.shape[1] and q.shape[1] % v.shape[1] == 0, heads)
    require(
        not features.get("causal") or features.get("window_right", 0) <= 0,
        "a causal mask hides every key that window_right would show; pass causal=False",
    )
    if (sinks := features.get("sinks")) is not None:
        if len(checked_tensor("sinks", sinks, 1)) != q.shape[1]:
            raise ValueError(f"sinks has {len(sinks)} entries for {q.shape[1]} query heads")
        sinks = sinks.detach().to(q.device, torch.float32)
    shape = Shape(
        tuple(qo_lens),
        tuple(kv_lens),
        q.shape[1],
        q.shape[2],
        group=q.shape[1] // v.shape[1],
        v_dim=v.shape[2],
    )
    attention = from_arguments(scale, {**features, **formats_of(q, k)}, shape)
    out, lse = results(*result, (*q.shape[:2], v.shape[2]), q.device, contract, sinks)
    if out.dtype not in _DTYPES and out.dtype != torch.float64:
        raise ValueError(f"the output is {out.dtype}; only assert_attention judges an fp8 output")
    q = q.half() if q.dtype == FP8 else q  # which is exact
    tokens = Tokens(q, *without_unlisted(attention, qo_lens, kv_lens, k, v), sinks)
    for name, tensor in (("q", tokens.q), ("K", tokens.k), ("V", tokens.v)):
        if not (widen(tensor) if tensor.dtype == FP8 else tensor).isfinite().all():
            raise ValueError(f"{name} holds NaN or infinity for a request's own tokens, so there is no truth")
    coarsest = max(q.dtype, out.dtype, key=lambda dtype: torch.finfo(dtype).eps)
    quantised = attention.cache.quantised and (v.dtype == FP8 or bool(attention.cache.scale_group(1)))
    precision: Precision = "fp32" if contract.precision == "fp8" and not quantised else contract.precision
    return Evidence(
        tokens, qo_lens, kv_lens, attention, Rounding(coarsest, precision, quantised=quantised), out, lse
    )


def _check_fit(q: Tensor, keys: list[Tensor], v: Tensor, table: PageTable) -> None:
    validate(table, pool_pages=len(v))
    if table.kv_indices.dtype != torch.int32:
        raise PageTableError("kv_indices holds addresses; give table.from_pointers(pages) and one pool")
    alike = all((k.shape[:3], k.dtype, k.device) == (v.shape[:3], v.dtype, v.device) for k in keys)
    if not alike or sum(k.shape[3] for k in keys) != q.shape[2]:
        k, v_shape = (" and ".join(f"{x.dtype} {list(x.shape)}" for x in part) for part in (keys, [v]))
        raise ValueError(f"q {list(q.shape)} does not fit K of {k} and V of {v_shape}")
    if v.shape[1] != table.page_size:
        raise ValueError(
            f"the table's pages hold {table.page_size} tokens, the cache's {v.shape[1]}: layout?"
        )
    if len(q) != int(table.qo_indptr[-1]):
        raise ValueError(f"q has {len(q)} rows, but the table has {int(table.qo_indptr[-1])} queries")
