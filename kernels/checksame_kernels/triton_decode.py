"""Split-KV grouped decode in Triton, for GQA and MLA: one query a request.

A first kernel attends to each of a request's key ranges and leaves fp32 partials
`[requests, heads, splits, v_dim + 1]`, the last channel being the range's LSE. A second merges them in a
fixed order. CPU tensors run the same source through Triton's interpreter.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy
import torch
import triton
import triton.language as tl
from torch import Tensor

SPLITS = 4
HEAD_TILE = 16  # the smallest tile of tl.dot

# The kernels call builtins only. tl.max, tl.sum and tl.zeros are themselves Triton functions, fixed as
# compiled or interpreted when Triton is imported; without them the device can choose at each call.


def _attend_range(
    q: tl.tensor, q_pe: tl.tensor, k: tl.tensor, k_pe: tl.tensor, v: tl.tensor,
    kv_indptr: tl.tensor, kv_indices: tl.tensor, last_page_len: tl.tensor, partials: tl.tensor,
    q_row: tl.int64, q_head: tl.int64, q_pe_row: tl.int64, q_pe_head: tl.int64,  # strides
    k_page: tl.int64, k_slot: tl.int64, k_head: tl.int64, k_pe_page: tl.int64, k_pe_slot: tl.int64,
    v_page: tl.int64, v_slot: tl.int64, v_head: tl.int64,
    page_size: tl.int32, heads: tl.int32, group: tl.int32, window_left: tl.int32,
    scale: tl.float32, soft_cap: tl.float32,
    QK: tl.constexpr, QK_TILE: tl.constexpr, PE: tl.constexpr, V: tl.constexpr, V_TILE: tl.constexpr,
    HEADS: tl.constexpr, KEYS: tl.constexpr, PARTS: tl.constexpr, OPERAND: tl.constexpr,
) -> None:  # fmt: skip
    request = tl.program_id(0).to(tl.int64)
    tiles_per_group = (group + HEADS - 1) // HEADS
    kv_head = (tl.program_id(1) // tiles_per_group).to(tl.int64)
    in_group = tl.program_id(1) % tiles_per_group * HEADS + tl.arange(0, HEADS)
    head, live_head = (kv_head * group + in_group)[:, None], (in_group < group)[:, None]
    part = tl.program_id(2)

    # This program's keys: an equal share, in whole tiles, of those that the query sees.
    first_page = tl.load(kv_indptr + request)
    pages = tl.load(kv_indptr + request + 1) - first_page
    length = tl.where(pages > 0, (pages - 1) * page_size + tl.load(last_page_len + request), 0)
    oldest = tl.where(window_left >= 0, tl.maximum(length - 1 - window_left, 0), 0)
    share = (length - oldest + PARTS * KEYS - 1) // (PARTS * KEYS) * KEYS
    start = oldest + part * share
    end = tl.minimum(start + share, length)

    qk_dim, v_dim = tl.arange(0, QK_TILE)[None, :], tl.arange(0, V_TILE)[None, :]
    query = tl.load(q + request * q_row + head * q_head + qk_dim, live_head & (qk_dim < QK), 0.0).to(OPERAND)
    if PE > 0:
        pe_dim = tl.arange(0, PE)[None, :]
        query_pe = tl.load(q_pe + request * q_pe_row + head * q_pe_head + pe_dim, live_head, 0.0).to(OPERAND)

    peak = tl.full((HEADS,), float("-inf"), tl.float32)
    total = tl.full((HEADS,), 0.0, tl.float32)
    weighted = tl.full((HEADS, V_TILE), 0.0, tl.float32)
    while start < end:
        position = start + tl.arange(0, KEYS)
        live = position < end  # masks the loads too: an unused slot may hold NaN
        page = tl.load(kv_indices + first_page + position // page_size, live, 0).to(tl.int64)[:, None]
        slot = (position % page_size).to(tl.int64)[:, None]
        key_rows = k + page * k_page + slot * k_slot + kv_head * k_head
        keys = tl.load(key_rows + qk_dim, live[:, None] & (qk_dim < QK), 0.0).to(OPERAND)
        scores = tl.dot(query, tl.trans(keys))
        if PE > 0:
            keys_pe = tl.load(k_pe + page * k_pe_page + slot * k_pe_slot + pe_dim, live[:, None], 0.0)
            scores += tl.dot(query_pe, tl.trans(keys_pe.to(OPERAND)))
            values = keys
        else:
            value_rows = v + page * v_page + slot * v_slot + kv_head * v_head
            values = tl.load(value_rows + v_dim, live[:, None] & (v_dim < V), 0.0).to(OPERAND)
        scores *= scale
        if soft_cap > 0:
            decay = tl.exp(-2 * tl.abs(scores) / soft_cap)  # tanh, in the form that cannot overflow
            scores = tl.where(scores < 0, -soft_cap, soft_cap) * (1 - decay) / (1 + decay)
        scores = tl.where(live[None, :], scores, float("-inf"))

        new_peak = tl.maximum(peak, tl.reduce(scores, 1, tl.standard._elementwise_max))
        weights, rescale = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        total = total * rescale + tl.reduce(weights, 1, tl.standard._sum_combine)
        weighted = weighted * rescale[:, None] + tl.dot(weights.to(OPERAND), values)
        peak = new_peak
        start += KEYS

    total = tl.where(total == 0, 1.0, total)  # an empty range gives 0 and -inf
    row = partials + ((request * heads + head) * PARTS + part) * (V + 1)
    tl.store(row + v_dim, weighted / total[:, None], live_head & (v_dim < V))
    tl.store(row + V, (peak + tl.log(total))[:, None], live_head)


def _merge_ranges(
    partials: tl.tensor, sinks: tl.tensor, out: tl.tensor, lse: tl.tensor,
    out_row: tl.int64, out_head: tl.int64, heads: tl.int32, v_scale: tl.float32,
    V: tl.constexpr, V_TILE: tl.constexpr, HEADS: tl.constexpr, PARTS: tl.constexpr, SINKS: tl.constexpr,
) -> None:  # fmt: skip
    request = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]
    v_dim = tl.arange(0, V_TILE)[None, :]
    live_head = head < heads
    rows = partials + (request * heads + head) * PARTS * (V + 1)

    sink = tl.load(sinks + head, live_head, 0.0) if SINKS else tl.full((HEADS, 1), float("-inf"), tl.float32)
    peak = sink
    for part in tl.static_range(PARTS):
        peak = tl.maximum(peak, tl.load(rows + part * (V + 1) + V, live_head, 0.0))
    shift = tl.where(peak == float("-inf"), 0.0, peak)

    total = tl.exp(sink - shift)
    weighted = tl.full((HEADS, V_TILE), 0.0, tl.float32)
    for part in tl.static_range(PARTS):
        weight = tl.exp(tl.load(rows + part * (V + 1) + V, live_head, 0.0) - shift)
        total += weight
        weighted += weight * tl.load(rows + part * (V + 1) + v_dim, live_head & (v_dim < V), 0.0)
    total = tl.where(total == 0, 1.0, total)
    result = (weighted / total * v_scale).to(out.dtype.element_ty)
    tl.store(out + request * out_row + head * out_head + v_dim, result, live_head & (v_dim < V))
    tl.store(lse + request * heads + head, peak + tl.log(total), live_head)


@functools.cache
def _kernel(function: Callable[..., None], interpreted: bool) -> Any:
    if interpreted:
        from triton.runtime.interpreter import InterpretedFunction

        return InterpretedFunction(function)
    return triton.jit(function, do_not_specialize=["page_size", "heads", "group", "window_left"])


def decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    kv_last_page_len: Tensor,
    *,
    sm_scale: float,
    window_left: int = -1,
    logits_soft_cap: float = 0.0,
    sinks: Tensor | None = None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Decode attention over a paged cache, with one query for each request.

    q is [requests, q_heads, dim]; the caches are [pages, page_size, kv_heads, dim], or views. Returns the
    output and the LSE [requests, q_heads], base e. A request without keys gives 0 and -inf.
    """
    table = (kv_indptr, kv_indices, kv_last_page_len)
    partials = _attend(
        q, None, k_cache, None, v_cache, table, sm_scale * k_scale, window_left, logits_soft_cap
    )
    return _merge(partials, q.dtype, sinks, v_scale, out)


def decode_mla(
    q_nope: Tensor,
    q_pe: Tensor,
    ckv: Tensor,
    k_pe: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    kv_last_page_len: Tensor,
    *,
    sm_scale: float,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """As `decode`, for absorbed MLA: ckv [pages, page_size, 512] is the key's first part and the value."""
    if q_pe.shape[:2] != q_nope.shape[:2] or k_pe.shape != (*ckv.shape[:2], q_pe.shape[2]):
        raise ValueError(f"q_pe {list(q_pe.shape)} and k_pe {list(k_pe.shape)} do not fit q_nope and ckv")
    latent = ckv.unsqueeze(2)
    partials = _attend(
        q_nope, q_pe, latent, k_pe, latent, (kv_indptr, kv_indices, kv_last_page_len), sm_scale
    )
    return _merge(partials, q_nope.dtype, None, 1.0, out)


def _attend(
    q: Tensor,
    q_pe: Tensor | None,
    k: Tensor,
    k_pe: Tensor | None,
    v: Tensor,
    table: tuple[Tensor, Tensor, Tensor],
    scale: float,
    window_left: int = -1,
    soft_cap: float = 0.0,
) -> Tensor:
    requests, heads, qk_dim = q.shape
    _, page_size, kv_heads, v_dim = v.shape
    pe_dim = 0 if q_pe is None else q_pe.shape[2]
    q_pe, k_pe = (q, k) if q_pe is None or k_pe is None else (q_pe, k_pe)
    if q.dtype not in (torch.float16, torch.bfloat16):
        raise ValueError(f"q must be float16 or bfloat16, not {q.dtype}")
    if requests != len(table[2]):
        raise ValueError(f"decode takes one query a request, not {requests} for {len(table[2])} requests")
    if heads % kv_heads or k.shape != (*v.shape[:3], qk_dim):
        raise ValueError(f"q {list(q.shape)}, K {list(k.shape)} and V {list(v.shape)} do not fit each other")
    if any(tensor.stride(-1) != 1 for tensor in (q, q_pe, k, k_pe, v, *table)):
        raise ValueError("the last dimension of every input must be contiguous")

    # The interpreter gets 16-bit arithmetic wrong, so it uses fp32. It is faster with fewer, larger tiles.
    interpreted = not q.is_cuda
    operand = tl.float32 if interpreted else tl.float16 if q.dtype == torch.float16 else tl.bfloat16
    group = heads // kv_heads
    head_tile = triton.next_power_of_2(group) if interpreted else HEAD_TILE
    partials = q.new_empty((requests, heads, SPLITS, v_dim + 1), dtype=torch.float32)
    grid = (requests, kv_heads * triton.cdiv(group, head_tile), SPLITS)
    with numpy.errstate(all="ignore"), torch.cuda.device_of(q):
        _kernel(_attend_range, interpreted)[grid](
            *(q, q_pe, k, k_pe, v, *table, partials),
            *(*q.stride()[:2], *q_pe.stride()[:2], *k.stride()[:3], *k_pe.stride()[:2], *v.stride()[:3]),
            *(page_size, heads, group, window_left, float(scale), float(soft_cap)),
            QK=qk_dim,
            QK_TILE=triton.next_power_of_2(qk_dim),
            PE=pe_dim,
            V=v_dim,
            V_TILE=triton.next_power_of_2(v_dim),
            HEADS=max(head_tile, HEAD_TILE),
            KEYS=32 if qk_dim > 128 else 64,
            PARTS=SPLITS,
            OPERAND=operand,
        )
    return partials


def _merge(
    partials: Tensor, dtype: torch.dtype, sinks: Tensor | None, v_scale: float, out: Tensor | None
) -> tuple[Tensor, Tensor]:
    requests, heads, v_dim = *partials.shape[:2], partials.shape[3] - 1
    if out is None:
        out = partials.new_empty((requests, heads, v_dim), dtype=dtype)
    if out.shape != (requests, heads, v_dim) or out.dtype != dtype or out.stride(2) != 1:
        raise ValueError(f"out must be {dtype} {[requests, heads, v_dim]} with a contiguous last dimension")
    if sinks is not None and (sinks.shape != (heads,) or sinks.dtype != torch.float32):
        raise ValueError(f"sinks must be float32 [{heads}], not {sinks.dtype} {list(sinks.shape)}")
    interpreted = not out.is_cuda
    merged = partials.new_empty(out.shape) if interpreted else out  # the interpreter misrounds to bf16
    lse = partials.new_empty((requests, heads))
    head_tile = triton.next_power_of_2(heads) if interpreted else 4
    with numpy.errstate(all="ignore"), torch.cuda.device_of(out):
        _kernel(_merge_ranges, interpreted)[requests, triton.cdiv(heads, head_tile)](
            *(partials, lse if sinks is None else sinks.contiguous(), merged, lse),
            *(*merged.stride()[:2], heads, float(v_scale)),
            V=v_dim,
            V_TILE=triton.next_power_of_2(v_dim),
            HEADS=head_tile,
            PARTS=SPLITS,
            SINKS=sinks is not None,
        )
    return out.copy_(merged) if interpreted else out, lse
