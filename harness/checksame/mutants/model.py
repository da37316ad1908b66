"""A right paged kernel in fp32 torch, cut into the steps of a real one so that a mutant can change one."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from checksame.backends import Capacity, Contract
from checksame.backends.adapters.common import ANY_LENGTHS, caches_by_slot
from checksame.backends.adapters.graphs import Replay
from checksame.basics.tensors import FP8, bits, narrow_to
from checksame.problem import Batch
from checksame.reference import rotate

SPLIT_KEYS = 512  # unless the case forces a count
Part = tuple[Tensor, Tensor]  # an output [heads, queries, v_dim] and its LSE [heads, queries]


@dataclass(frozen=True)
class Work:
    """One request's part of the plan, as recorded when `plan` ran."""

    index: int
    first_query: int
    queries: int
    keys: int
    pages: Tensor  # int64

    @property
    def rows(self) -> slice:
        return slice(self.first_query, self.first_query + self.queries)

    @property
    def q_position(self) -> Tensor:
        return torch.arange(self.keys - self.queries, self.keys, device=self.pages.device)

    @property
    def k_position(self) -> Tensor:
        return torch.arange(self.keys, device=self.pages.device)


class Model:
    """The right kernel that torch mutants subclass.

    Every mutant declares this same wide contract, so that it gives no hint of the fault.
    """

    contract = Contract(
        head_dims=(64, 72, 128, (192, 128)),
        **ANY_LENGTHS,
        mla=True,
        window=True,
        soft_cap=True,
        sinks=True,
        rope=True,
        fp8_cache=True,
        fp8_out=True,
        hnd=True,
        freed_pages=True,
        same_bits=("rerun", "pages", "twins", "batch"),
        workspace_bytes=2**12,
    )

    def __init__(self) -> None:
        self.works: list[Work] = []

    def plan(self, batch: Batch) -> None:
        self.works = self.list_work(batch)

    def list_work(self, batch: Batch) -> list[Work]:
        starts, entries, pages = batch.qo_indptr.tolist(), batch.kv_indptr.tolist(), batch.kv_indices.long()
        return [
            Work(i, starts[i], starts[i + 1] - starts[i], keys, pages[entries[i] : entries[i + 1]])
            for i, keys in enumerate(batch.kv_lens.tolist())
            if starts[i + 1] > starts[i]
        ]

    def run(self, batch: Batch, out: Tensor, workspace: Tensor) -> tuple[Tensor, Tensor]:
        lse = torch.full(batch.out_shape[:2], -math.inf, device=batch.device)
        caches = self.caches(batch)
        for work in self.works:
            result, sums = self.add_sinks(batch, work, self.attend(batch, work, caches))
            self.store(batch, work, out, result.transpose(0, 1) * batch.out_scale)
            lse[work.rows] = sums.T
        return out, lse

    def capture(self, batch: Batch, capacity: Capacity) -> Replay:
        graph = type(self)()  # with a plan of its own
        workspace = torch.zeros(self.contract.workspace_bytes, dtype=torch.uint8, device=batch.device)

        def replay(later: Batch) -> tuple[Tensor, Tensor]:
            graph.plan_replay(batch, later)
            out = torch.full(later.out_shape, math.nan, device=later.device).to(later.out_dtype)
            return graph.run(later, out, workspace)

        return replay

    def plan_replay(self, captured: Batch, batch: Batch) -> None:
        self.plan(batch)

    def attend(self, batch: Batch, work: Work, caches: tuple[Tensor, Tensor]) -> Part:
        k, v = self.gather(batch, work, caches)
        scores = self.mask(batch, work, self.modify_scores(batch, work, self.scores(batch, work, k)))
        v = v * self.v_scale(batch, work)
        parts = [self.partial(batch, scores[..., a:b], v[:, a:b]) for a, b in self.splits(batch, work)]
        return parts[0] if len(parts) == 1 else self.merge(parts)

    def caches(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return K and V as [pages, page_size, kv_heads, dim]; in MLA, k_pe and ckv."""
        if batch.case.kind == "mla":
            return batch.k_pe[:, :, None], batch.ckv[:, :, None]
        return caches_by_slot(batch)

    def page_ids(self, batch: Batch, work: Work, cache: Tensor) -> Tensor:
        return work.pages

    def read(self, batch: Batch, work: Work, caches: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        """Gather a request's K and V in whole pages: [kv_heads, slots, dim]."""
        pages = (bits(cache)[self.page_ids(batch, work, cache)].view(cache.dtype) for cache in caches)
        k, v = ((x.half() if x.dtype == FP8 else x).flatten(0, 1).transpose(0, 1) for x in pages)
        return (torch.cat([v, k], dim=-1) if batch.case.kind == "mla" else k), v

    def gather(self, batch: Batch, work: Work, caches: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        k, v = self.read(batch, work, caches)
        return k[:, : work.keys].contiguous().float(), v[:, : work.keys].contiguous().float()

    def queries(self, batch: Batch, work: Work) -> Tensor:
        """Return a request's q as [heads, queries, dim]."""
        return batch.q[work.rows].transpose(0, 1).contiguous().float()

    def rope_positions(self, work: Work) -> Tensor:
        return work.q_position

    def scale(self, batch: Batch, work: Work) -> float:
        return batch.sm_scale * batch.k_scale

    def v_scale(self, batch: Batch, work: Work) -> float:
        return batch.v_scale

    def scores(self, batch: Batch, work: Work, k: Tensor) -> Tensor:
        """Return the scores [heads, queries, keys]."""
        q = self.queries(batch, work)
        if batch.rope:
            q = rotate(q, self.rope_positions(work), batch.rope).float()
            k = rotate(k, work.k_position, batch.rope).float()
        return by_group(q, k.transpose(1, 2)) * self.scale(batch, work)

    def modify_scores(self, batch: Batch, work: Work, scores: Tensor) -> Tensor:
        return self.cap(batch, scores)

    def cap(self, batch: Batch, scores: Tensor) -> Tensor:
        cap = batch.logits_soft_cap
        return cap * torch.tanh(scores / cap) if cap else scores

    def span(self, batch: Batch, work: Work) -> tuple[Tensor, Tensor]:
        """Return the first and the last key that each row sees."""
        position = work.q_position
        first = position - batch.window_left if batch.window_left >= 0 else torch.zeros_like(position)
        return first, position if batch.causal else torch.full_like(position, work.keys - 1)

    def hidden(self, batch: Batch, work: Work) -> Tensor:
        first, last = self.span(batch, work)
        return (work.k_position < first[:, None]) | (work.k_position > last[:, None])

    def mask(self, batch: Batch, work: Work, scores: Tensor) -> Tensor:
        return scores.masked_fill_(self.hidden(batch, work), -math.inf)

    def splits(self, batch: Batch, work: Work) -> list[tuple[int, int]]:
        count = max(1, min(work.keys, batch.case.splits or -(-work.keys // SPLIT_KEYS)))
        return [(work.keys * i // count, work.keys * (i + 1) // count) for i in range(count)]

    def peak(self, scores: Tensor) -> Tensor:
        return scores.amax(-1, keepdim=True).nan_to_num(nan=math.nan, neginf=0)

    def weigh(self, batch: Batch, weights: Tensor, v: Tensor) -> Tensor:
        """Multiply the weights by V. A key that no row weighs is not loaded: it may lie on a freed page."""
        return by_group(weights, v.where(weights.flatten(0, 1).any(0)[:, None], 0))

    def partial(self, batch: Batch, scores: Tensor, v: Tensor) -> Part:
        peak = self.peak(scores) if scores.shape[-1] else scores.new_zeros(*scores.shape[:2], 1)
        weights = (scores - peak).exp()
        total = weights.sum(-1, keepdim=True)
        return self.weigh(batch, weights, v) / total.masked_fill(total == 0, 1), (peak + total.log())[..., 0]

    def merge(self, parts: list[Part]) -> Part:
        outs, lses = (torch.stack(side) for side in zip(*parts, strict=True))
        weights = (lses - self.peak(lses.movedim(0, -1))[..., 0]).exp()
        total = weights.sum(0)
        return (weights[..., None] * outs).sum(0) / total.masked_fill(total == 0, 1)[
            ..., None
        ], lses.logsumexp(0)

    def add_sinks(self, batch: Batch, work: Work, part: Part) -> Part:
        if batch.sinks is None:
            return part
        return Model.merge(self, [part, (torch.zeros_like(part[0]), batch.sinks[:, None].expand_as(part[1]))])

    def store(self, batch: Batch, work: Work, out: Tensor, result: Tensor) -> None:
        bits(out)[work.rows] = bits(narrow_to(result, out.dtype))


def by_group(rows: Tensor, shared: Tensor) -> Tensor:
    """Multiply [heads, m, a] by [kv_heads, a, b], each head by its group's matrix."""
    (heads, m, a), (kv_heads, _, b) = rows.shape, shared.shape
    return (rows.reshape(kv_heads, heads // kv_heads * m, a) @ shared).view(heads, m, b)
