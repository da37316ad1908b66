"""Float64 attention over ragged requests, with its error bounds. MLA is the case where V is a part of K."""

import math
from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from checksame.attention import Places, Rows
from checksame.basics.tensors import FP8, bits, offsets, upload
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
    sinks: bool = True  # if not, the LSE is -inf wherever no key is seen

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
    (_, q_heads, dim), (_, kv_heads, _) = call.tokens.q.shape, call.tokens.v.shape
    first, end = attention.key_range(rows)
    truth = _without_keys(call, len(first), np.flatnonzero(end <= first))
    shape = (kv_heads, q_heads // kv_heads, dim)
    budget = budget or Budget.on(truth.out.device.type)
    lists = [own.valid if only is None else own.valid[only] for own in attention.lists]
    parts = (
        gathered(rows, np.hstack(lists), shape, budget) if lists else blocks(rows, first, end, shape, budget)
    )
    # Inference mode saves a tenth of the time, but a user's mod may keep a tensor that it makes.
    with nullcontext() if any(f.from_backend for f in attention.features) else torch.inference_mode():
        for block in parts:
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


def _without_keys(call: Call, rows: int, empty_rows: np.ndarray) -> Truth:
    """Allocate a truth. If a row may be in no block, fill it with the result of seeing no key."""
    attention, q = call.attention, call.tokens.q
    of_lse = (rows, q.shape[1])
    shapes = ((*of_lse, call.tokens.v.shape[2]), of_lse)
    out, lse = (q.new_empty(shape, dtype=torch.float64) for shape in shapes)
    out_bound, lse_bound = (q.new_empty(shape, dtype=torch.float32) for shape in shapes)
    sinks = sinks_in(attention, call.tokens.sinks)
    if len(empty_rows) or attention.lists:
        out.zero_()
        lse[:] = -math.inf if sinks is None else sinks
        out_bound.fill_(max(output_floor(attention, call.rounding), SMALLEST))
        lse_bound.copy_(lse_floor(lse, call.rounding))
    all_see_keys = attention.sees_whole_ranges and not len(empty_rows)
    empty = None if all_see_keys else torch.ones_like(lse, dtype=torch.bool)
    return Truth(out, lse, out_bound, lse_bound, empty_rows, empty, sinks is not None)


def _fill(truth: Truth, block: Block | Gathered, call: Call) -> None:
    """Compute one block, a few KV heads at a time, and store its rows in `truth`."""
    tokens, attention, device = call.tokens, call.attention, call.tokens.q.device
    kv_heads, sinks = tokens.k.shape[1], sinks_in(attention, tokens.sinks)
    request, slot, query, key, real = block.indices()
    tiles, group = len(request), tokens.q.shape[1] // kv_heads
    queries, keys = np.array(call.qo_lens)[request], np.array(call.kv_lens)[request]
    q_index = offsets(call.qo_lens)[request] + query - (keys - queries)
    k_index = offsets(call.kv_lens)[request] + key
    arrays = [slot, q_index.ravel(), k_index.ravel(), query.reshape(tiles, 1, -1, 1, 1)]
    arrays += [x.reshape(tiles, 1, 1, 1, -1) for x in (request, key, queries, keys, real)]
    arrays.append(np.arange(kv_heads * group).reshape(1, kv_heads, 1, group, 1))
    slots, q_rows, k_rows, of_query, of_request, of_key, *lengths, is_real, q_head = upload(
        arrays, np.int64, device
    )

    def grouped(tensor: Tensor, heads: slice) -> Tensor:
        """View [tokens, heads, ...] as [tokens, some KV heads, group, channels]."""
        whole = tensor.view(tensor.shape[0], kv_heads, group, -1)
        return whole if block.heads_at_once >= kv_heads else whole[:, heads]

    for first in range(0, kv_heads, block.heads_at_once):
        heads, k, v, head = slice(first, first + block.heads_at_once), tokens.k, tokens.v, q_head
        if block.heads_at_once < kv_heads:
            k, v, head = k[:, heads], v[:, heads], head[:, heads]
        places = Places(of_request, head, of_query, of_key, *lengths)
        visible = attention.visible(places)
        dense = Dense(
            q=attention.query.decode(_gather(grouped(tokens.q, heads), q_rows, tiles)),
            k=attention.cache.decode(_gather(k, k_rows, tiles), "k"),
            v=attention.cache.decode(_gather(v, k_rows, tiles), "v"),
            places=places,
            hidden=~(visible if real.all() else visible.logical_and(is_real)),
            sinks=None if sinks is None else grouped(sinks[None], heads).double()[:, :, None],
        )
        exact = softmax(dense, attention)
        out_bound, lse_bound = bounds(dense, exact, attention, call.rounding)
        results = [(truth.out, exact.out), (truth.out_bound, out_bound.clamp_(min=SMALLEST))]
        results += [(truth.lse, exact.lse), (truth.lse_bound, lse_bound)]
        if truth.empty is not None:
            results.append((truth.empty, exact.scores.amax(-1, keepdim=True).isneginf()))
        for whole, part in results:
            target, by_row = grouped(whole, heads), part.transpose(1, 2)
            if slot.shape == (1, target.shape[0]):  # one tile has all the rows
                target.copy_(by_row[0])
            else:  # a padded row repeats the last real one, so it does not matter which of them is stored
                target[slots] = by_row.to(whole.dtype)


def _gather(source: Tensor, index: Tensor, tiles: int) -> Tensor:
    """Index [tokens, heads, ...] by [tiles * n], giving [tiles, heads, n, ...]."""
    if source.dtype == FP8:
        return _gather(bits(source), index, tiles).view(FP8)
    return source.index_select(0, index).view(tiles, -1, *source.shape[1:]).transpose(1, 2)
