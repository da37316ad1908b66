"""Assertions for users' own tests: on a batch, on bare tensors, or on a kernel and a case."""

from checksame.assertions.bare import assert_mla_attention, assert_paged_attention
from checksame.assertions.cases import assert_attention, assert_backend
from checksame.assertions.top_k import assert_topk_attention
from checksame.assertions.verdict import LowerPrecisionWarning, WrongAttention

__all__ = [
    "LowerPrecisionWarning",
    "WrongAttention",
    "assert_attention",
    "assert_backend",
    "assert_mla_attention",
    "assert_paged_attention",
    "assert_topk_attention",
]
