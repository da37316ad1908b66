"""Float64 attention over ragged requests, with its error bounds. MLA is the case where V is a part of K."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from checksame.attention import Places, Rows
from checksame.attention.format import Half
from checksame.basics.tensors import bits, offsets, upload
from checksame.errors import ChecksameError
from checksame.problem import Case, Tokens
from checksame.reference.blocks import Block, Budget, Gathered, blocks, gathered
from checksame.reference.bounds import SMALLEST, bounds, lse_floor, output_floor
from checksame.reference.call import Call, Precision
from checksame.reference.softmax import Dense, sinks_in, softmax


@dataclass(frozen=True)
class Truth:
    """The exact result and its bounds. A row that sees no key gives 0, and the LSE -inf or its sink."""

    out: Tensor  # float64 [queries, q_heads, v_dim]
    lse: Tensor  # float64 [queries, q_heads], base e
    out_bound: Tensor  # float32
    lse_bound: Tensor  # float32
    empty_rows: np.ndarray  # the queries that see no key under any head
    empty: Tensor | None = None  # bool [queries, q_heads]: where no key is seen; None if nowhere

    @property
    def sees_no_key(self) -> bool:
        """Whether no row sees a key, so that there is no attention to compare."""
        return self.empty is not None and bool(self.empty.all())


def expected(case: Case, tokens: Tokens | None = None, precision: Precision = "fp32") -> Truth:
    """Compute what a kernel should give for the case."""
    return truth_of(Call.of(case, tokens, precision))


@torch.no_grad()
def truth_of(call: Call, budget: Budget | None = None, only: np.ndarray | None = None) -> Truth:
    """Compute a call's exact result and bounds: for all queries, or for the ascending indices in `only`."""
    attention, rows = call.attention, Rows.of(tuple(call.qo_lens), tuple(call.kv_lens))
    if only is not None:
        rows = Rows(*(column[only] for column in rows))
    (_, q_heads, dim), (_, kv_heads, v_dim) = call.tokens.q.shape, call.tokens.v.shape
    out = call.tokens.q.new_zeros((len(rows.query), q_heads, v_dim), dtype=torch.float64)
    lse = out.new_full(out.shape[:2], -math.inf)
    if (sinks := sinks_in(attention, call.tokens.sinks)) is not None:
        lse[:] = sinks
    first, end = attention.key_range(rows)
    truth = Truth(
        out,
        lse,
        torch.full_like(out, max(output_floor(attention, call.rounding), SMALLEST), dtype=torch.float32),
        lse_floor(lse, call.rounding).float(),
        np.flatnonzero(end <= first),
    )
    if len(truth.empty_rows) or not attention.sees_whole_ranges:
        truth = replace(truth, empty=torch.ones_like(lse, dtype=torch.bool))
    shape = (kv_heads, q_heads // kv_heads, dim)
    budget = budget or Budget.on(out.device.type)
    lists = [own.valid if only is None else own.valid[only] for own in attention.lists]
    for block in (
        gathered(rows, np.hstack(lists), shape, budget) if lists else blocks(rows, first, end, shape, budget)
    ):
        _fill(truth, block, call)
    if truth.empty is not None and not attention.sees_whole_ranges:  # this waits for the device
        empty = truth.empty.cpu().numpy()
        truth = replace(
            truth, empty_rows=np.flatnonzero(empty.all(1)), empty=truth.empty if empty.any() else None
        )
    for mod in attention.scores:
        if mod.may_hide_keys and not (truth.lse < math.inf).all():
            raise ChecksameError(f"{mod.name} returned NaN or infinity for a key that its query sees")
    out, out_bound = attention.output.store(truth.out, truth.out_bound)
    return replace(truth, out=out, out_bound=out_bound.float())


def _fill(truth: Truth, block: Block | Gathered, call: Call) -> None:
    """Compute one block, a few KV heads at a time, and store its rows in `truth`."""
    tokens, attention, device = call.tokens, call.attention, call.tokens.q.device
    request, slot, query, key, real = block.indices()
    queries, keys = np.array(call.qo_lens)[request], np.array(call.kv_lens)[request]
    q_index = offsets(call.qo_lens)[request] + query - (keys - queries)
    k_index = offsets(call.kv_lens)[request] + key
    indices = upload([slot, q_index, k_index, request, queries, keys, query, key, real], np.int64, device)
    slots, q_rows, k_rows = indices[:3]
    of_request = [x[:, :, None, None, None] for x in indices[3:6]]
    of_query, of_key, is_real = (
        indices[6][:, None, :, None, None],
        *(x[:, None, None, None] for x in indices[7:]),
    )
    kv_heads, sinks = tokens.k.shape[1], sinks_in(attention, tokens.sinks)

    def grouped(tensor: Tensor) -> Tensor:
        """View [queries, q_heads, ...] as [queries, kv_heads, group, channels]."""
        return tensor.view(len(tensor), kv_heads, tensor.shape[1] // kv_heads, -1)

    def cached(stored: Tensor, half: Half) -> Tensor:
        return attention.cache.decode(_gather(stored, k_rows), half)

    q_head = torch.arange(tokens.q.shape[1], device=device).view(1, kv_heads, 1, -1, 1)
    for first in range(0, kv_heads, block.heads_at_once):
        heads = slice(first, first + block.heads_at_once)
        places = Places(of_request[0], q_head[:, heads], of_query, of_key, *of_request[1:])
        dense = Dense(
            q=attention.query.decode(_gather(grouped(tokens.q)[:, heads], q_rows)),
            k=cached(tokens.k[:, heads], "k"),
            v=cached(tokens.v[:, heads], "v"),
            places=places,
            hidden=~attention.visible(places) | (is_real == 0),
            sinks=None if sinks is None else grouped(sinks[None]).double()[:, heads, None],
        )
        exact = softmax(dense, attention)
        out_bound, lse_bound = bounds(dense, exact, attention, call.rounding)
        results = [(truth.out, exact.out), (truth.out_bound, out_bound.clamp_(min=SMALLEST))]
        results += [(truth.lse, exact.lse), (truth.lse_bound, lse_bound)]
        if truth.empty is not None:
            results.append((truth.empty, exact.scores.amax(-1, keepdim=True).isneginf()))
        for whole, part in results:
            # A padded row repeats the last real one, so it does not matter which of them is stored.
            grouped(whole)[:, heads][slots] = part.transpose(1, 2).to(whole.dtype)


def _gather(source: Tensor, index: Tensor) -> Tensor:
    """Index [tokens, heads, ...] by [tiles, n], giving a contiguous [tiles, heads, n, ...]."""
    return bits(source)[index].transpose(1, 2).contiguous().view(source.dtype)
