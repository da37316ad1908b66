"""A right kernel in overridable steps, and faults that real kernels have had."""

import copy
import math

import torch

import checksame


@checksame.backend(window=True, window_right=True, spans=True, sinks=True)
class Right:
    def run(self, batch):
        k, v = (x.float().repeat_interleave(batch.case.group, 1) for x in batch.unpaged())
        sizes = batch.case.qo_lens, batch.case.kv_lens, batch.case.kv_lens
        parts = zip(*map(torch.split, (batch.q.float(), k, v), sizes), strict=True)
        outs, lses = zip(*(self.request(batch, batch.mask(i), *x) for i, x in enumerate(parts)), strict=True)
        return torch.cat(outs).to(batch.dtype), torch.cat(lses)

    def request(self, batch, seen, q, k, v):
        scores = self.masked(torch.einsum("mhd,nhd->hmn", q, k) * self.scale(batch), seen)
        sinks = torch.full((batch.q_heads,), -math.inf) if batch.sinks is None else batch.sinks
        weights = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], -1).softmax(-1)[..., :-1]
        return self.mix(weights, seen, v), self.lse(scores, sinks[:, None]).T

    def scale(self, batch):
        return batch.sm_scale

    def masked(self, scores, seen):
        return scores.masked_fill(~seen, -math.inf)

    def mix(self, weights, seen, v):
        return torch.einsum("hmn,nhd->mhd", weights, v)

    def lse(self, scores, sinks):
        return torch.logaddexp(scores.logsumexp(-1), sinks)


class MasksVByTheFirstRow(Right):
    def mix(self, weights, seen, v):
        return super().mix(weights, seen, v * seen[0, :, None, None])


class MasksWithMinus10000(Right):
    def masked(self, scores, seen):
        return scores.masked_fill(~seen, -1e4)


class SinkOutsideTheMaximum(Right):
    def lse(self, scores, sinks):
        top = scores.amax(-1)
        return top + ((scores - top[..., None]).exp().sum(-1) + (sinks - top).exp()).log()


class KeepsSpansWithinATile(Right):
    def masked(self, scores, seen):
        queries, keys = seen.shape
        return super().masked(
            scores, seen & (torch.arange(keys) // 16 <= torch.arange(keys - queries, keys)[:, None] // 16)
        )


class IgnoresSpans(Right):
    def masked(self, scores, seen):
        return super().masked(scores, seen.tril(seen.shape[1] - seen.shape[0]))


@checksame.backend(window=True, alibi=True)
class AlibiKernelHasNoWindow(Right):
    def request(self, batch, seen, q, k, v):
        if batch.alibi_slopes is None:
            return super().request(batch, seen, q, k, v)
        age = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
        scores = torch.einsum("mhd,nhd->hmn", q, k) * batch.sm_scale - batch.alibi_slopes[:, None, None] * age
        scores = self.masked(scores, age >= 0)
        return self.mix(scores.softmax(-1), seen, v), scores.logsumexp(-1).T


class TakesTheNextHeadsSink(Right):
    def run(self, batch):
        batch = copy.copy(batch)
        if batch.sinks is not None:
            batch.sinks = batch.sinks.view(batch.kv_heads, -1).roll(-1, 1).flatten()
        return super().run(batch)[0]


@checksame.backend(sinks=True, cache_formats="fp8_per_token_head")
def scales_the_weights(batch):
    """Right, for one query. It applies V's scales to the weights, and then rounds those."""
    k, v = (x.double().repeat_interleave(batch.case.group, 1).transpose(0, 1) for x in batch.unpaged())
    scales = v.abs().amax(-1, keepdim=True) / 448
    scores = torch.cat([k @ batch.q[0, :, :, None].double() * batch.sm_scale, batch.sinks[:, None, None]], 1)
    weights = (scores - scores.amax(1, keepdim=True)).exp()
    rounded = (weights[:, :-1] * scales).to(batch.dtype).double()
    return ((rounded * v / scales).sum(1) / weights.sum(1))[None].to(batch.dtype)


class LosesKey20(Right):
    def masked(self, scores, seen):
        return super().masked(scores, seen & (torch.arange(seen.shape[1]) != 20))


class KeepsTheFirstScale(Right):
    def __init__(self):
        self.by_shape = {}

    def scale(self, batch):
        return self.by_shape.setdefault((batch.q.shape, batch.max_kv_len), batch.sm_scale)
