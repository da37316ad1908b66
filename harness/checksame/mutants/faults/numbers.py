"""Faults in arithmetic: extreme values, odd shapes, dropped arguments and the LSE."""

import math

import torch
from torch import Tensor

from checksame.mutants.kinds import Kind, mutant
from checksame.mutants.model import Model, Part, Work
from checksame.problem import Batch


@mutant(Kind.EXTREME)
class FiniteMinusInfinity(Model):
    """Masks with -10000 in the rows that see a key."""

    def mask(self, batch: Batch, work: Work, scores: Tensor) -> Tensor:
        hidden = self.hidden(batch, work)
        return scores.masked_fill_(hidden, -1e4).masked_fill_(hidden.all(1, keepdim=True), -math.inf)


@mutant(Kind.EXTREME)
class PeakStartsAtZero(Model):
    """The running maximum starts at 0, so rows whose scores are all far below it underflow."""

    def partial(self, batch: Batch, scores: Tensor, v: Tensor) -> Part:
        return super().partial(batch, scores.masked_fill(scores.exp() == 0, -math.inf), v)


@mutant(Kind.EXTREME)
class CapAfterWindow(Model):
    """Applies the soft cap after the window's mask, which turns -inf into -cap."""

    def mask(self, batch: Batch, work: Work, scores: Tensor) -> Tensor:
        scores = super().mask(batch, work, scores)
        if batch.logits_soft_cap:
            scores.masked_fill_(work.k_position < self.span(batch, work)[0][:, None], -batch.logits_soft_cap)
        return scores


@mutant(Kind.EXTREME)
class TanhOverflows(Model):
    """Computes the soft cap's tanh as (e^2x - 1) / (e^2x + 1), which is NaN from x = 45 on."""

    def cap(self, batch: Batch, scores: Tensor) -> Tensor:
        if not (cap := batch.logits_soft_cap):
            return scores
        grown = (2 * scores / cap).expm1()
        return cap * grown / (grown + 2)


@mutant(Kind.EXTREME)
class AccumulatorIn16Bits(Model):
    """In decode, rounds the running output to 16 bits after every 16 keys."""

    def weigh(self, batch: Batch, weights: Tensor, v: Tensor) -> Tensor:
        if weights.shape[1] > 1 or v.shape[1] <= 16:
            return super().weigh(batch, weights, v)
        total = weights.new_zeros(())
        for some_weights, some_v in zip(weights.split(16, -1), v.split(16, 1), strict=True):
            total = (total + super().weigh(batch, some_weights, some_v)).to(batch.dtype).float()
        return total


@mutant(Kind.SHAPE)
class Group7TakenAs8(Model):
    """With groups of 7, finds a head's K by dividing by 8."""

    def scores(self, batch: Batch, work: Work, k: Tensor) -> Tensor:
        return super().scores(batch, work, self._each_head(batch, k))

    def weigh(self, batch: Batch, weights: Tensor, v: Tensor) -> Tensor:
        return super().weigh(batch, weights, self._each_head(batch, v))

    def _each_head(self, batch: Batch, x: Tensor) -> Tensor:
        return x[torch.arange(batch.q_heads) // 8] if batch.case.group == 7 else x


@mutant(Kind.SHAPE)
class TileEndsInsideGroup(Model):
    """Where a tile of 128 (query, head) rows ends inside a group, the rest get the next query's mask."""

    def mask(self, batch: Batch, work: Work, scores: Tensor) -> Tensor:
        group, hidden = batch.case.group, self.hidden(batch, work).repeat(batch.q_heads, 1, 1)
        for edge in range(128, (work.queries - 1) * group, 128):
            query, head = divmod(edge, group)
            if head:
                hidden[head::group, query] = hidden[0, query + 1].clone()
        return scores.masked_fill_(hidden, -math.inf)


@mutant(Kind.SHAPE)
class Dim72CutTo64(Model):
    """Scores only whole blocks of 16 channels."""

    def queries(self, batch: Batch, work: Work) -> Tensor:
        q = super().queries(batch, work).clone()
        q[..., batch.qk_dim // 16 * 16 :] = 0
        return q


@mutant(Kind.DROPPED)
class DecodeIgnoresValueScale(Model):
    """Ignores v_scale in decode."""

    def v_scale(self, batch: Batch, work: Work) -> float:
        return 1.0 if work.queries == 1 else batch.v_scale


@mutant(Kind.DROPPED)
class CapDropsKeyScale(Model):
    """Ignores k_scale when there is a soft cap."""

    def scale(self, batch: Batch, work: Work) -> float:
        return batch.sm_scale if batch.logits_soft_cap else super().scale(batch, work)


@mutant(Kind.DROPPED)
class RopeOffsetIgnored(Model):
    """Rotates the queries of a later prefill chunk as if they began at position 0."""

    def rope_positions(self, work: Work) -> Tensor:
        return work.q_position - (work.keys - work.queries) * (1 < work.queries < work.keys)


@mutant(Kind.DROPPED)
class MlaDefaultScale(Model):
    """In MLA prefill, uses 1/sqrt(576) whatever the scale."""

    def scale(self, batch: Batch, work: Work) -> float:
        return 576**-0.5 if batch.case.kind == "mla" and work.queries > 1 else super().scale(batch, work)


@mutant(Kind.LSE)
class MergeInBase2(Model):
    """Weighs splits by 2^LSE, though their LSE is in base e."""

    def merge(self, parts: list[Part]) -> Part:
        out, _ = super().merge([(out, lse * math.log(2)) for out, lse in parts])
        return out, super().merge(parts)[1]


@mutant(Kind.LSE)
class EmptyRowLsePositive(Model):
    """Gives the LSE +inf for a row that sees no key, though it declares -inf."""

    def add_sinks(self, batch: Batch, work: Work, part: Part) -> Part:
        out, lse = super().add_sinks(batch, work, part)
        return out, lse.masked_fill(lse.isneginf(), math.inf)


@mutant(Kind.LSE)
class SinkOverflowsLse(Model):
    """Leaves the sink out of the row's maximum, so one far above all scores overflows, as in vllm's FA3."""

    def add_sinks(self, batch: Batch, work: Work, part: Part) -> Part:
        out, lse = super().add_sinks(batch, work, part)
        return out, lse.masked_fill(part[1].isfinite() & (lse - part[1]).exp().isinf(), math.inf)


@mutant(Kind.LSE)
class SinkMissingFromLse(Model):
    """In prefill, counts the sink in the output but not in the LSE."""

    def add_sinks(self, batch: Batch, work: Work, part: Part) -> Part:
        out, lse = super().add_sinks(batch, work, part)
        return out, part[1] if work.queries > 1 else lse
