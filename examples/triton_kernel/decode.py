"""A paged decode kernel in Triton, with a planted bug and without it.

pytest --checksame-backend decode.py:buggy
pytest --checksame-backend decode.py:fixed
"""

import os

import torch

import checksame

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["page_size", "group"])
def attend(
    q, k_cache, v_cache, block_table, kv_lens, out,
    q_row, q_head, k_page, k_slot, k_head, v_page, v_slot, v_head, table_row,  # strides
    page_size, group, scale,
    DIM: tl.constexpr, HEADS: tl.constexpr, KEYS: tl.constexpr, BUG: tl.constexpr,
):  # fmt: skip
    """One program for each request, KV head and tile of its query heads."""
    request, kv_head = tl.program_id(0), tl.program_id(1)
    member = tl.program_id(2) * HEADS + tl.arange(0, HEADS)[:, None]
    head, channel = kv_head * group + member, tl.arange(0, DIM)[None, :]
    query = tl.load(q + request * q_row + head * q_head + channel, member < group, 0.0).to(tl.float32)
    length = tl.load(kv_lens + request)
    if BUG:  # past the first page, a full last page comes out as an empty one
        miscounted = (length - 1) // page_size * page_size + length % page_size
        length = tl.where(length > page_size, miscounted, length)

    top = tl.full((HEADS, 1), float("-inf"), tl.float32)
    total = tl.full((HEADS, 1), 0.0, tl.float32)
    mixed = tl.full((HEADS, DIM), 0.0, tl.float32)
    start = tl.full((), 0, tl.int32)
    while start < length:
        key = start + tl.arange(0, KEYS)
        live = key < length
        page = tl.load(block_table + request * table_row + key // page_size, live, 0).to(tl.int64)
        k_rows = k_cache + page * k_page + key % page_size * k_slot + kv_head * k_head
        v_rows = v_cache + page * v_page + key % page_size * v_slot + kv_head * v_head
        k = tl.load(k_rows[:, None] + channel, live[:, None], 0.0).to(tl.float32)
        v = tl.load(v_rows[:, None] + channel, live[:, None], 0.0).to(tl.float32)

        scores = tl.dot(query, tl.trans(k), input_precision="ieee") * scale
        scores = tl.where(live[None, :], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1, keep_dims=True))
        weights, fade = tl.exp(scores - new_top), tl.exp(top - new_top)
        total = total * fade + tl.sum(weights, 1, keep_dims=True)
        mixed = mixed * fade + tl.dot(weights, v, input_precision="ieee")
        top = new_top
        start += KEYS
    row = request * tl.num_programs(1) * group + head
    tl.store(out + row * DIM + channel, mixed / total, member < group)


def decode(batch, bug: bool) -> torch.Tensor:
    q, k, v, table = batch.q, batch.k_cache, batch.v_cache, batch.block_table
    out = torch.empty(batch.out_shape, dtype=torch.float32, device=q.device)
    attend[len(q), batch.kv_heads, triton.cdiv(batch.case.group, 16)](
        *(q, k, v, table, batch.kv_lens, out),
        *(*q.stride()[:2], *k.stride()[:3], *v.stride()[:3], table.stride(0)),
        *(batch.page_size, batch.case.group, batch.sm_scale),
        DIM=batch.qk_dim,
        HEADS=16,
        KEYS=32 if q.is_cuda else 256,
        BUG=bug,
    )
    return out.to(batch.dtype)


def too_slow_to_interpret(case) -> str | None:
    tiles = case.kv_heads * triton.cdiv(case.group, 16) * sum(keys // 256 + 1 for keys in case.kv_lens)
    return "too large for Triton's interpreter" if tiles > 40 and not torch.cuda.is_available() else None


@checksame.backend(prefill=False, declines=too_slow_to_interpret)
def buggy(batch):
    return decode(batch, bug=True)


@checksame.backend(prefill=False, declines=too_slow_to_interpret)
def fixed(batch):
    return decode(batch, bug=False)
