"""Faults in which keys a row sees, and in rows that see none."""

import math
from dataclasses import replace

from torch import Tensor
from torch.nn.functional import pad

from checksame.basics.tensors import bits
from checksame.mutants.kinds import Kind, mutant
from checksame.mutants.model import Model, Part, Work
from checksame.problem import Batch


@mutant(Kind.EMPTY)
class EmptyRequestUnwritten(Model):
    """Leaves the rows of a request without keys unwritten."""

    def store(self, batch: Batch, work: Work, out: Tensor, result: Tensor) -> None:
        if work.keys:
            super().store(batch, work, out, result)


@mutant(Kind.EMPTY)
class EmptyRequestZeroesNeighbour(Model):
    """A request without keys also zeroes the row before its own."""

    def store(self, batch: Batch, work: Work, out: Tensor, result: Tensor) -> None:
        super().store(batch, work, out, result)
        if not work.keys and work.first_query:
            bits(out)[work.first_query - 1] = 0


@mutant(Kind.EMPTY)
class IdleRequestShiftsTable(Model):
    """The request after one without queries starts at that one's first page."""

    def list_work(self, batch: Batch) -> list[Work]:
        def shifted(work: Work) -> Work:
            if not work.index or batch.case.qo_lens[work.index - 1]:
                return work
            first = int(batch.kv_indptr[work.index - 1])
            return replace(work, pages=batch.kv_indices[first : first + len(work.pages)].long())

        return [shifted(work) for work in super().list_work(batch)]


@mutant(Kind.EMPTY)
class EarlyRowsSeeFirstTile(Model):
    """Causal, with 128 more queries than keys: the early rows see keys 0..63, as in flashinfer's fa2."""

    def span(self, batch: Batch, work: Work) -> tuple[Tensor, Tensor]:
        first, last = super().span(batch, work)
        if batch.causal and work.queries - work.keys >= 128:
            last = last.masked_fill(last < 30, 63)
        return first, last


@mutant(Kind.EMPTY)
class EmptySplitsMergeToNan(Model):
    """Computes -inf - -inf when it merges the splits of a row that sees no key."""

    def merge(self, parts: list[Part]) -> Part:
        out, lse = super().merge(parts)
        return out.masked_fill(lse.isneginf()[..., None], math.nan), lse


@mutant(Kind.MASK)
class LoneKeyOnLastPageLost(Model):
    """In decode, leaves out the newest key if it is alone on a page of 16 or more."""

    def span(self, batch: Batch, work: Work) -> tuple[Tensor, Tensor]:
        first, last = super().span(batch, work)
        alone = work.keys > batch.page_size >= 16 and work.keys % batch.page_size == 1
        return first, last - int(alone and work.queries == 1)


@mutant(Kind.MASK)
class LongRowLosesOneKey(Model):
    """Leaves out key 2048."""

    def hidden(self, batch: Batch, work: Work) -> Tensor:
        return super().hidden(batch, work) | (work.k_position == 2048)


@mutant(Kind.MASK)
class WindowWideAtPageEdge(Model):
    """In decode, a window that starts with a page takes one key more."""

    def span(self, batch: Batch, work: Work) -> tuple[Tensor, Tensor]:
        first, last = super().span(batch, work)
        if work.queries == 1 and batch.page_size > 1:
            first = first - (first % batch.page_size == 0).long()
        return first, last


@mutant(Kind.MASK)
class LongChunkAlignedTopLeft(Model):
    """Aligns the causal mask top-left for chunks of more than 64 queries."""

    def span(self, batch: Batch, work: Work) -> tuple[Tensor, Tensor]:
        first, last = super().span(batch, work)
        if batch.causal and 64 < work.queries < work.keys:
            last = last - (work.keys - work.queries)
        return first, last


@mutant(Kind.MASK)
class NonCausalWindowEndsEarly(Model):
    """Non-causal with a window: the first 128 rows of more stop early, as in flashinfer's fa2."""

    def span(self, batch: Batch, work: Work) -> tuple[Tensor, Tensor]:
        first, last = super().span(batch, work)
        if not batch.causal and batch.window_left >= 0 and work.queries > 128:
            loaded = -(-(batch.window_left + 128) // 128) * 128
            last[:128] = last[:128].clamp(max=max(0, int(first[0])) + loaded - 1)
        return first, last


@mutant(Kind.MASK)
class PaddingLanesInSum(Model):
    """Without a mask, rows of fewer than 8 keys count the other lanes as scores of 0."""

    def partial(self, batch: Batch, scores: Tensor, v: Tensor) -> Part:
        if not batch.causal and batch.window_left < 0 and 0 < (keys := v.shape[1]) < 8:
            scores, v = pad(scores, (0, 8 - keys)), pad(v, (0, 0, 0, 8 - keys))
        return super().partial(batch, scores, v)
