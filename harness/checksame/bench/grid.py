"""The benchmark's shapes, and the FLOPs and bytes from which a case's roofline time follows."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from checksame.attention import Rows
from checksame.basics.tensors import DTYPES, offsets
from checksame.bench.results import Decode, Work
from checksame.problem import Case, Request

OTHER_GROUP = "cases"


def _shape(name: str, lengths: Iterable[tuple[int, int]], **fields: Any) -> Case:
    requests = tuple(Request(queries, keys) for queries, keys in lengths)
    return Case(requests, name, dtype="bf16", page_order="shuffled", **fields)


def _paged(
    name: str, lengths: Iterable[tuple[int, int]], q_heads: int = 32, kv_heads: int = 8, **fields: Any
) -> Case:
    fields = {"head_dim": 128, "page_size": 16} | fields
    return _shape(name, lengths, q_heads=q_heads, kv_heads=kv_heads, **fields)


def _mla(name: str, lengths: Iterable[tuple[int, int]], heads: int = 128, **fields: Any) -> Case:
    return _shape(name, lengths, kind="mla", q_heads=heads, page_size=64, **fields)


_RAGGED = [(1, 64 + (i * 2654435761 % 4096) ** 2 // 2800) for i in range(128)]
_FP8: dict[str, Any] = {"fp8_query": True, "fp8_cache": True}
_V32: dict[str, Any] = {"top_k": 2048, "cache_format": "fp8_ds_mla"}
_V4: dict[str, Any] = {
    "top_k": 128,
    "topk_lists": "newest",
    "cache_format": "fp8_v4",
    "head_dim": 512,
    "sinks": True,
}


GRID = (
    _paged("decode-64x4k", 64 * [(1, 4096)]),
    _paged("decode-1x32k", [(1, 32768)]),
    _paged("decode-256x1k", 256 * [(1, 1024)], 64, 8),
    _paged("decode-ragged", _RAGGED, 64, 16),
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
    _mla("sparse-fp8-128h", 128 * [(2, 32768)], **_V32),
    _mla("sparse-fp8-small", 8 * [(1, 32768)], 64, **_V32),
    _mla("sparse-fp8-16h", 64 * [(1, 32768)], 16, **_V32),
    _mla("sparse-128h", 128 * [(2, 32768)], top_k=2048),
    _mla("sparse-16h", 64 * [(1, 32768)], 16, top_k=2048),
    _mla("sparse-v4-128h", 128 * [(2, 32768)], extra_top_k=1024, **_V4),
    _mla("sparse-v4-small", 8 * [(1, 32768)], 64, extra_top_k=512, **_V4),
    _mla("sparse-prefill-128h", [(4096, 8192)], top_k=2048),
    _mla("sparse-prefill-16h", [(4096, 8192)], 16, top_k=2048),
    _mla("sparse-prefill-v4", [(4096, 8192)], 64, top_k=640, head_dim=512),
    _mla("fp8-mla-128h", 128 * [(1, 4096)], **_FP8),
    _mla("fp8-mla-16h", 128 * [(1, 4096)], 16, **_FP8),
    _paged("fp8-prefill-1x8k", [(8192, 8192)], **_FP8),
    _paged("fp8-prefill-16x1k", 16 * [(1024, 1024)], **_FP8),
    _paged("fp8-prefill-chunked", 4 * [(512, 8192)], **_FP8),
    _paged("fp8-decode-64x4k", 64 * [(1, 4096)], **_FP8),
    _paged("fp8-decode-8x512", 8 * [(1, 512)], **_FP8),
    _paged("fp8-decode-1x32k", [(1, 32768)], **_FP8),
    _paged("dense-dim-64", 4 * [(4096, 4096)], head_dim=64),
    _paged("dense-dim-256", 2 * [(4096, 4096)], 16, head_dim=256),
    _paged("dense-chunked-page-128", 4 * [(512, 8192)], page_size=128),
    _paged("dense-1x8k-page-256", [(8192, 8192)], page_size=256),
    _paged("dense-page-1", 4 * [(2048, 2048)], page_size=1),
    _paged("dense-ragged-dim-256", _RAGGED, 16, 2, head_dim=256),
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
    """Return the shape of that name, or else all whose names start with it."""
    exact = [case for case in GRID if case.name == name]
    return exact or [case for case in GRID if case.name.startswith(name)]


def work_of(case: Case) -> Work:
    """Count the least work of a case. Bytes are the queries, the output, and each key that is seen, once."""
    attention, rows = case.attention, Rows.of(case.qo_lens, case.kv_lens)
    if attention.sees_whole_ranges:
        first, end = attention.key_range(rows)
        pairs, first_rows = int((end - first).clip(0).sum()), np.unique(rows.request, return_index=True)[1]
        live_keys = int((rows.keys - first)[first_rows].sum())
    elif attention.lists:
        first_keys = offsets(case.kv_lens)[rows.request, None]
        listed = [(first_keys + own.valid)[own.valid >= 0] for own in attention.lists]
        pairs = sum(map(len, listed))
        live_keys = sum(int(np.count_nonzero(np.bincount(keys))) for keys in listed)
    else:
        masks = (
            attention.request_mask(case.shape, i, torch.device("cpu")) for i in range(len(case.requests))
        )
        pairs, live_keys = np.sum([(int(m.sum()), int(m.any(0).sum())) for m in masks], axis=0).tolist()
    plain = DTYPES[case.dtype]
    dims = [case.qk_dim] if case.kind == "mla" else [case.qk_dim, case.v_dim]
    key_bytes = case.kv_heads * sum(attention.cache.token_bytes(dim, plain) for dim in dims)
    q_bytes, out_bytes = (each.dtype(plain).itemsize for each in (attention.query, attention.output))
    row_bytes = case.q_heads * (q_bytes * case.qk_dim + out_bytes * case.v_dim)
    return Work(
        shape=case.name,
        group=case.name.partition("-")[0] if case in GRID else OTHER_GROUP,
        flops=2 * case.q_heads * (case.qk_dim + case.v_dim) * pairs,
        bytes=int(live_keys) * key_bytes + case.total_queries * row_bytes,
        fp8=case.fp8_query and case.fp8_cache,
    )
