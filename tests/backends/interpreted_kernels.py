"""Decode in Triton as it is written for a GPU: 16-bit operands, an fp8 cache, and 64-bit strides."""

import os

os.environ["TRITON_INTERPRET"] = "1"

import torch
import triton
import triton.language as tl

import checksame


@triton.jit
def attend(
    q, k_cache, v_cache, table, out, length, page_stride: tl.int64, scale, v_scale,
    PAGE: tl.constexpr, DIM: tl.constexpr, KEYS: tl.constexpr, WRAPS: tl.constexpr,
):  # fmt: skip
    """One request and one KV head, with 16 query heads."""
    head, channel, key = tl.arange(0, 16)[:, None], tl.arange(0, DIM)[None, :], tl.arange(0, KEYS)
    start = tl.load(table + key // PAGE, key < length, 0) * page_stride
    if WRAPS:  # a real fault, which must still be found
        start = start % 2**31
    rows = (start + key % PAGE * DIM)[:, None] + channel
    query = tl.load(q + head * DIM + channel)
    k = tl.load(k_cache + rows, (key < length)[:, None], 0.0).to(query.dtype)
    v = tl.load(v_cache + rows, (key < length)[:, None], 0.0).to(query.dtype)
    scores = tl.where((key < length)[None, :], tl.dot(query, tl.trans(k)) * scale, float("-inf"))
    weights = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
    mixed = tl.dot(weights.to(query.dtype), v) / tl.sum(weights, 1, keep_dims=True) * v_scale
    tl.store(out + head * DIM + channel, mixed.to(out.dtype.element_ty))


@checksame.backend(fp8_cache=True, fp8_out=True, prefill=False)
def right(batch, out, wraps=False):
    k, v, length = batch.k_cache, batch.v_cache, batch.max_kv_len
    scales = (batch.sm_scale * batch.k_scale, batch.v_scale * batch.out_scale)
    sizes = (batch.page_size, batch.qk_dim, max(16, triton.next_power_of_2(length)))
    attend[1,](batch.q, k, v, batch.block_table, out, length, k.stride(0), *scales, *sizes, wraps)


@checksame.backend(prefill=False)
def wraps(batch, out):
    right(batch, out, wraps=True)


@triton.jit
def sum_of_products(a, b, out, scale):
    index = tl.arange(0, 4)
    x, y = tl.load(a + index), tl.load(b + index)
    tl.store(out, tl.sum(tl.where(x < y, x * y, x - y)) * scale)


def bf16_arithmetic():
    a, b = (torch.tensor(x).bfloat16() for x in ([1.5, -2, 0, 4], [2.0, 0.25, 1, -1]))
    sum_of_products[1,](a, b, out := torch.zeros(1), 1 + 2**-10)  # a scale that bf16 would round to 1
    return float(out) * 1024


@triton.jit
def count_within(out, low, high, absent: tl.constexpr):
    index = tl.arange(0, 8)
    within = (index >= low and index < high) or index == 7 or (absent is not None and absent > 0)
    tl.store(out, tl.sum(within.to(tl.int32)))


def logic_on_tensors():
    count_within[1,](out := torch.zeros(1, dtype=torch.int32), 2, 5, None)
    return int(out)
