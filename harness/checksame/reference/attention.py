"""Float64 attention over ragged requests, with its error bounds. MLA is the case where V is a part of K."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from checksame.basics.tensors import FP8, bits, ragged, upload
from checksame.problem import Case, Tokens
from checksame.reference.blocks import Block, Budget, blocks
from checksame.reference.bounds import Rounding, as_fp8, bounds, lse_floor, output_floor
from checksame.reference.options import Options, Precision
from checksame.reference.softmax import Dense, hidden_keys, softmax


@dataclass(frozen=True)
class Truth:
    """A row that sees no key has the output 0, and the LSE -inf or its sink."""

    out: Tensor  # float64 [queries, q_heads, v_dim]
    lse: Tensor  # float64 [queries, q_heads], base e
    out_bound: Tensor  # float32
    lse_bound: Tensor  # float32
    empty_rows: np.ndarray  # the queries that see no key


def rounding_of(case: Case, tokens: Tokens, precision: Precision) -> Rounding:
    """What the bounds may assume of a case's generated values."""
    return Rounding(
        tokens.q.dtype,
        precision,
        random_v=tokens.random_v,
        quantised=case.fp8_cache,
        equal_scores=case.values in ("census", "tally") and not case.sinks,
        level_scores=case.values == "level" and not (case.sinks or case.rope),
    )


def expected(case: Case, tokens: Tokens | None = None, precision: Precision = "fp32") -> Truth:
    """What a kernel should give for the case."""
    tokens = tokens or Tokens.generate(case)
    rounding = rounding_of(case, tokens, precision)
    truth = attend(tokens, case.qo_lens, case.kv_lens, Options.of(case), rounding)
    if not case.fp8_out:
        return truth
    out, bound = as_fp8(truth.out, truth.out_bound, case.out_scale)
    return replace(truth, out=out, out_bound=bound.float())


@torch.no_grad()
def attend(
    tokens: Tokens,
    qo_lens: Sequence[int],
    kv_lens: Sequence[int],
    options: Options,
    rounding: Rounding | None = None,
    budget: Budget | None = None,
) -> Truth:
    """For any tensors. Without `rounding`, the bounds are the worst case for the dtype of q."""
    rounding = rounding or Rounding(tokens.q.dtype, quantised=tokens.k.dtype == FP8)
    (queries, q_heads, dim), (_, kv_heads, v_dim) = tokens.q.shape, tokens.v.shape
    out = tokens.q.new_zeros((queries, q_heads, v_dim), dtype=torch.float64)
    lse = out.new_full((queries, q_heads), -math.inf)
    if tokens.sinks is not None:
        lse[:] = tokens.sinks
    truth = Truth(
        out,
        lse,
        torch.full_like(out, max(output_floor(options, rounding), 2.0**-126), dtype=torch.float32),
        lse_floor(lse, rounding).float(),
        _empty_rows(qo_lens, kv_lens, options),
    )
    shape = (kv_heads, q_heads // kv_heads, dim)
    for block in blocks(qo_lens, kv_lens, options, shape, budget or Budget.on(out.device.type)):
        _fill(truth, block, tokens, options, rounding)
    return truth


def _empty_rows(qo_lens: Sequence[int], kv_lens: Sequence[int], options: Options) -> np.ndarray:
    request, row = ragged(qo_lens)
    m, n = np.array(qo_lens)[request], np.array(kv_lens)[request]
    return np.flatnonzero(n - m + row < 0 if options.causal else n == 0)


def _fill(truth: Truth, block: Block, tokens: Tokens, options: Options, rounding: Rounding) -> None:
    q_index, q_position, k_index, k_position, real = upload(block.indices(), np.int64, tokens.q.device)
    q_position, k_position = q_position[:, None, :, None], k_position[:, None, :]
    hidden = hidden_keys(q_position[..., None], k_position[:, :, None, None], options)
    hidden |= (real == 0)[:, None, None, None]
    kv_heads = tokens.k.shape[1]

    def grouped(tensor: Tensor) -> Tensor:
        """[queries, q_heads, ...] as [queries, kv_heads, group, channels]"""
        return tensor.view(len(tensor), kv_heads, tensor.shape[1] // kv_heads, -1)

    for first in range(0, kv_heads, block.heads_at_once):
        heads = slice(first, first + block.heads_at_once)
        dense = Dense(
            q=_gather(grouped(tokens.q)[:, heads], q_index, 1.0),
            k=_gather(tokens.k[:, heads], k_index, options.k_scale),
            v=_gather(tokens.v[:, heads], k_index, options.v_scale),
            q_position=q_position,
            k_position=k_position,
            hidden=hidden,
            sinks=None if tokens.sinks is None else grouped(tokens.sinks[None]).double()[:, heads, None],
        )
        exact = softmax(dense, options)
        out_bound, lse_bound = bounds(dense, exact, options, rounding)
        results = (exact.out, exact.lse, out_bound.clamp_(min=2.0**-126), lse_bound)
        for whole, part in zip(
            (truth.out, truth.lse, truth.out_bound, truth.lse_bound), results, strict=True
        ):
            # A padded row repeats the last real one, so it does not matter which of them is stored.
            grouped(whole)[:, heads][q_index] = part.transpose(1, 2).to(whole.dtype)


def _gather(source: Tensor, index: Tensor, scale: float) -> Tensor:
    """[tokens, heads, ...] and [tiles, n] to float64 [tiles, heads, n, ...]."""
    rows = bits(source)[index].view(source.dtype).transpose(1, 2)
    if rows.dtype == FP8:
        rows = rows.half()
    wide = rows.to(torch.float64, memory_format=torch.contiguous_format)
    return wide if scale == 1 else wide.mul_(scale)
