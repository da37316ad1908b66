"""The benchmark's shapes, and the work that any case demands."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from checksame.attention import Rows
from checksame.basics.tensors import DTYPES
from checksame.bench.results import Decode, Work
from checksame.problem import Case, Request

OTHER_GROUP = "cases"


def _shape(name: str, lengths: Iterable[tuple[int, int]], **fields: Any) -> Case:
    requests = tuple(Request(queries, keys) for queries, keys in lengths)
    return Case(requests, name, dtype="bf16", page_order="shuffled", **fields)


def _paged(name: str, lengths: Iterable[tuple[int, int]], q_heads: int = 32, kv_heads: int = 8) -> Case:
    return _shape(name, lengths, q_heads=q_heads, kv_heads=kv_heads, head_dim=128, page_size=16)


def _mla(name: str, lengths: Iterable[tuple[int, int]], heads: int = 128) -> Case:
    return _shape(name, lengths, kind="mla", q_heads=heads, page_size=64)


GRID = (
    _paged("decode-64x4k", 64 * [(1, 4096)]),
    _paged("decode-1x32k", [(1, 32768)]),
    _paged("decode-256x1k", 256 * [(1, 1024)], 64, 8),
    _paged("decode-ragged", [(1, 64 + (i * 2654435761 % 4096) ** 2 // 2800) for i in range(128)], 64, 16),
    _paged("decode-mha", 32 * [(1, 2048)], 32, 32),
    _paged("decode-8x512", 8 * [(1, 512)]),
    _paged("prefill-1x8k", [(8192, 8192)]),
    _paged("prefill-16x1k", 16 * [(1024, 1024)]),
    _paged("prefill-chunked", 4 * [(512, 8192)]),
    _paged("prefill-mixed", 2 * [(1024, 4096)] + 62 * [(1, 2048)]),
    _paged("prefill-33", [(33, 33)], 64, 16),
    _mla("mla-128h", 128 * [(1, 4096)]),
    _mla("mla-16h", 128 * [(1, 4096)], 16),
    _mla("mla-mtp", 64 * [(2, 8192)]),
    _mla("mla-1x4023", [(1, 4023)]),
    _mla("mla-2x128", 2 * [(128, 512)]),
)


def case_of(decode: Decode) -> Case:
    return _shape(
        decode.name,
        decode.batch * [(1, decode.keys)],
        q_heads=decode.group * decode.kv_heads,
        kv_heads=decode.kv_heads,
        head_dim=decode.head_dim,
        page_size=decode.page_size,
        fp8_cache=decode.cache == "fp8",
        causal=False,
    )


def shapes_named(name: str) -> list[Case]:
    """The shape of that name, or else all whose names start with it."""
    exact = [case for case in GRID if case.name == name]
    return exact or [case for case in GRID if case.name.startswith(name)]


def work_of(case: Case) -> Work:
    """Count the least work of a case. Bytes are the queries, the output, and each key that is seen, once."""
    attention, rows = case.attention, Rows.of(case.qo_lens, case.kv_lens)
    if attention.sees_whole_ranges:
        first, end = attention.key_range(rows)
        pairs, first_rows = int((end - first).clip(0).sum()), np.unique(rows.request, return_index=True)[1]
        live_keys = int((rows.keys - first)[first_rows].sum())
    else:
        masks = (
            attention.request_mask(case.shape, i, torch.device("cpu")) for i in range(len(case.requests))
        )
        pairs, live_keys = np.sum([(int(m.sum()), int(m.any(0).sum())) for m in masks], axis=0).tolist()
    plain = DTYPES[case.dtype]
    key_elements = case.qk_dim if case.kind == "mla" else case.kv_heads * (case.qk_dim + case.v_dim)
    row_bytes = case.q_heads * (
        plain.itemsize * case.qk_dim + attention.output.dtype(plain).itemsize * case.v_dim
    )
    return Work(
        shape=case.name,
        group=case.name.partition("-")[0] if case in GRID else OTHER_GROUP,
        flops=2 * case.q_heads * (case.qk_dim + case.v_dim) * pairs,
        bytes=live_keys * key_elements * attention.cache.dtype(plain).itemsize
        + case.total_queries * row_bytes,
    )
