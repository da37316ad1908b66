"""The assertion on a top-k MLA call as kernels take it: a pool, and each query's slots in it."""

from typing import Any

import torch
from torch import Tensor

from checksame.assertions.bare import checked_tensor, evidence_of
from checksame.assertions.verdict import require_right
from checksame.attention.stored import named_rows, with_one_scale
from checksame.backends import Contract
from checksame.reference import Precision
from checksame.reference.call import describe_call

__tracebackhide__ = True


def assert_topk_attention(
    out: Tensor | tuple[Tensor, Tensor],
    q: Tensor,
    cache: Tensor,
    topk_slots: Tensor,
    *,
    sm_scale: float,
    v_dim: int = 512,
    topk_lens: Tensor | None = None,
    cache_format: str = "",
    extra_cache: Tensor | None = None,
    extra_topk_slots: Tensor | None = None,
    extra_topk_lens: Tensor | None = None,
    lse: Tensor | None = None,
    lse_base: str | int = "e",
    lse_sinks: bool = True,
    precision: Precision = "fp32",
    strict: bool = False,
    **features: Any,
) -> float:
    """Like `assert_attention`, on q `[queries, heads, dim]` and a cache `[pages, page_size, 1, width]`.

    `topk_slots` is `[queries, top_k]`. `features` are named as a batch's attributes, such as `sinks`.
    In a message, the keys are the rows that any list names, counted in the order of their slots.
    """
    q = checked_tensor("q", q, 3)
    pools = {"": (cache, topk_slots, topk_lens), "extra_": (extra_cache, extra_topk_slots, extra_topk_lens)}
    k, lists = named_rows(len(q), q.shape[2], pools, cache_format)
    if not 0 < v_dim <= q.shape[2]:
        raise ValueError(f"v_dim must be 1 to the {q.shape[2]} channels of q, not {v_dim}")
    k = k.to(q.device)
    features = with_one_scale(features) | lists | {"cache_format": cache_format}
    contract = Contract(precision=precision, lse_base=lse_base, lse_sinks=lse_sinks)
    with torch.no_grad():
        evidence = evidence_of(
            (out, lse), q, k, k[..., :v_dim], [len(q)], [len(k)], sm_scale, features, contract
        )
    return require_right(evidence, strict, describe_call(evidence, None, mla=True))
