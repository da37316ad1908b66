"""Faults in addresses: narrow offsets, full lists, unused slots and strides."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from checksame.basics.tensors import bits
from checksame.mutants.kinds import Kind, mutant
from checksame.mutants.model import Model, Part, Work, by_group
from checksame.problem import Batch


@mutant(Kind.CAPACITY)
class PageIdIn16Bits(Model):
    """Keeps page ids in 16 bits."""

    def page_ids(self, batch: Batch, work: Work, cache: Tensor) -> Tensor:
        return work.pages % 2**16


@mutant(Kind.CAPACITY)
class PageOffsetIn31Bits(Model):
    """Page id times page stride wraps at 2^31 elements."""

    def page_ids(self, batch: Batch, work: Work, cache: Tensor) -> Tensor:
        return work.pages * cache.stride(0) % 2**31 // cache.stride(0)


@mutant(Kind.CAPACITY)
class WorkListFull(Model):
    """The work list holds 256 requests, and drops the rest."""

    def list_work(self, batch: Batch) -> list[Work]:
        return super().list_work(batch)[:256]


@mutant(Kind.CAPACITY)
class PageListFull(Model):
    """Holds 1024 pages of a request, and goes round again after them."""

    def page_ids(self, batch: Batch, work: Work, cache: Tensor) -> Tensor:
        return work.pages[torch.arange(len(work.pages), device=batch.device) % 1024]


@mutant(Kind.UNUSED)
class PageTailTimesZero(Model):
    """On pages of 64 or more, multiplies the unused V slots by a weight of 0, as vllm's FA3 does."""

    def attend(self, batch: Batch, work: Work, caches: tuple[Tensor, Tensor]) -> Part:
        out, lse = super().attend(batch, work, caches)
        if batch.page_size >= 64:
            tail = self.read(batch, work, caches)[1][:, work.keys :].float()
            out = out + by_group(out.new_zeros(*out.shape[:2], tail.shape[1]), tail)
        return out, lse


@mutant(Kind.UNUSED)
class PageTailInRowPeak(Model):
    """In decode, takes the row's largest score before it masks the slot after the last key."""

    def attend(self, batch: Batch, work: Work, caches: tuple[Tensor, Tensor]) -> Part:
        after = self.read(batch, work, caches)[0][:, work.keys : work.keys + 1].float()
        self._stray = None
        if work.queries == 1 and after.numel():
            self._stray = by_group(self.queries(batch, work), after.transpose(1, 2)) * self.scale(batch, work)
        return super().attend(batch, work, caches)

    def partial(self, batch: Batch, scores: Tensor, v: Tensor) -> Part:
        if self._stray is not None:  # weights underflow that far below the peak
            scores = scores.masked_fill(scores < self._stray - 87, -math.inf)
        return super().partial(batch, scores, v)


@mutant(Kind.UNUSED)
class KeysLeftOfWindowTimesZero(Model):
    """Multiplies the V left of the window by a weight of 0, though a server frees those pages."""

    def weigh(self, batch: Batch, weights: Tensor, v: Tensor) -> Tensor:
        return by_group(weights, v)


@mutant(Kind.UNUSED)
class FullLastPageReadsNext(Model):
    """If the last page is exactly full, loads the pool's next page too, with a weight of 0."""

    def attend(self, batch: Batch, work: Work, caches: tuple[Tensor, Tensor]) -> Part:
        out, lse = super().attend(batch, work, caches)
        if work.keys and batch.page_size > 1 and work.keys % batch.page_size == 0:
            beyond = self.read(batch, replace(work, pages=work.pages[-1:] + 1), caches)[1].float()
            out = out + by_group(out.new_zeros(*out.shape[:2], batch.page_size), beyond)
        return out, lse


@mutant(Kind.STRIDE)
class PagePaddingIgnored(Model):
    """Computes the page stride from the shape, without the padding after each page."""

    def caches(self, batch: Batch) -> tuple[Tensor, Tensor]:
        k, v = (
            x.as_strided(x.shape, (x.stride(0) - batch.case.page_padding, *x.stride()[1:]))
            for x in super().caches(batch)
        )
        return k, v


@mutant(Kind.STRIDE)
class QueryHeadStrideIgnored(Model):
    """In prefill, takes the heads of q to lie side by side."""

    def queries(self, batch: Batch, work: Work) -> Tensor:
        if work.queries == 1:
            return super().queries(batch, work)
        q = batch.q.as_strided(batch.q.shape, (batch.q.stride(0), batch.qk_dim, 1))
        return q[work.rows].transpose(0, 1).contiguous().float()


@mutant(Kind.STRIDE)
class WritesPastOutput(Model):
    """Stores whole tiles of 4 rows, so the last one can run past the end of the output."""

    def store(self, batch: Batch, work: Work, out: Tensor, result: Tensor) -> None:
        super().store(batch, work, out, result)
        end = out.storage_offset() + len(out) * out.stride(0)
        room = out.untyped_storage().nbytes() // out.element_size() - end  # beyond it, nothing could show
        if work.rows.stop == len(out) and work.queries % 4 and room > 0:
            bits(out).as_strided((min(room, out.stride(0)),), (1,), end).zero_()
