"""Kernels for testing the tester: right ones that round as real ones do, and some with one fault each."""

import math

import torch

import checksame
from checksame.basics.tensors import bits, narrow_to
from checksame.problem.case import FEATURES


def pages_of(batch, request):
    """K and V as float32 [q_heads, keys, dim], by way of the block table."""
    pages, keys = batch.block_table[request], int(batch.kv_lens[request])
    for cache in (batch.k_cache, batch.v_cache):
        rows = bits(cache)[pages].view(cache.dtype).float()
        rows = (rows.transpose(1, 2) if batch.layout == "HND" else rows).flatten(0, 1)[:keys]
        yield rows.transpose(0, 1).repeat_interleave(batch.case.group if batch.kv_heads > 1 else 1, 0)


def rotated(x, positions, rope, dtype):
    """With fp32 angles, and the arithmetic in `dtype`."""
    dim = rope.dim or x.shape[-1]
    angles = positions[:, None].float() / rope.scale * rope.base ** (-torch.arange(0, dim, 2) / dim)
    cos, sin, x = angles.cos().to(dtype), angles.sin().to(dtype), x.to(dtype, copy=True)
    first, second = (
        (slice(0, dim, 2), slice(1, dim, 2)) if rope.interleaved else (slice(dim // 2), slice(dim // 2, dim))
    )
    a, b = x[..., first].clone(), x[..., second].clone()
    x[..., first], x[..., second] = a * cos - b * sin, b * cos + a * sin
    return x


@checksame.backend(head_dims=(64, 128, (192, 128)), **dict.fromkeys(FEATURES, True))
class Flash:
    """fp32 scores; weights, the partials of each split and the output are rounded to 16 bits."""

    rope_dtype = torch.float32

    def run(self, batch):
        parts = [self.request(batch, i) for i, m in enumerate(batch.case.qo_lens) if m]
        if not parts:
            return torch.empty(batch.out_shape).to(batch.out_dtype), torch.empty(batch.out_shape[:2])
        out, lse = (torch.cat(tensors, dim=1).transpose(0, 1) for tensors in zip(*parts, strict=True))
        out = (out.to(batch.dtype).float() * batch.v_scale).to(batch.dtype)
        return narrow_to(out.float() * batch.out_scale, batch.out_dtype), lse[..., 0]

    def request(self, batch, i):
        q = batch.q[batch.qo_indptr[i] : batch.qo_indptr[i + 1]].float().transpose(0, 1)
        k, v = pages_of(batch, i)
        m, n = q.shape[1], k.shape[1]
        rows, keys = torch.arange(n - m, n), torch.arange(n)
        if batch.rope:
            dtype = self.rope_dtype or batch.dtype
            q, k = (
                rotated(x, at, batch.rope, dtype).to(batch.dtype).float() for x, at in ((q, rows), (k, keys))
            )
        scores = self.scores(batch, q, k).masked_fill(self.hidden(batch, rows[:, None], keys), -math.inf)
        sinks = torch.full((batch.q_heads,), -math.inf) if batch.sinks is None else batch.sinks
        return self.softmax(batch, scores, v, sinks[:, None, None].expand(-1, m, 1))

    def hidden(self, batch, rows, keys):
        return ((keys > rows) & batch.causal) | ((keys < rows - batch.window_left) & (batch.window_left >= 0))

    def scores(self, batch, q, k):
        scores = q @ k.mT * (batch.sm_scale * batch.k_scale)
        if cap := batch.logits_soft_cap:  # tanh.approx has 11 good bits
            scores = cap * torch.tanh(scores / cap).half().float()
        return scores

    def softmax(self, batch, scores, v, sinks):
        outs, lses = [v.new_zeros(*sinks.shape[:2], v.shape[-1])], [sinks]
        splits = batch.case.splits or 1
        for part, values in zip(scores.tensor_split(splits, -1), v.tensor_split(splits, 1), strict=True):
            if part.numel():
                top = part.amax(-1, keepdim=True).nan_to_num(neginf=0)
                weights = (part - top).exp()
                rounded = weights.to(batch.dtype).float()
                total = (rounded if batch.case.seed % 2 else weights).sum(-1, keepdim=True)  # both are in use
                outs.append((rounded @ values / total.clamp(min=1)).to(batch.dtype).float())
                lses.append(top + total.log())
        lse = torch.stack(lses).logsumexp(0)
        return sum(
            out * (part - lse.nan_to_num(neginf=0)).exp() for out, part in zip(outs, lses, strict=True)
        ), lse

    def append(self, batch):
        page, slot = self.slots(batch)
        if batch.case.kind == "mla":
            batch.ckv[page, slot], batch.k_pe[page, slot] = batch.ckv_new, batch.k_pe_new
            return
        if batch.pages:
            raise checksame.Unsupported("no append to pointer pages")
        for cache, new, scale in (
            (batch.k_cache, batch.k_new, batch.k_scale),
            (batch.v_cache, batch.v_new, batch.v_scale),
        ):
            by_slot = cache.transpose(1, 2) if batch.layout == "HND" else cache
            bits(by_slot)[page, slot] = bits(narrow_to(new.float() / scale, cache.dtype))

    def slots(self, batch):
        page = batch.kv_indices[batch.kv_indptr[batch.batch_indices] + batch.positions // batch.page_size]
        return page, batch.positions % batch.page_size


class ScalesQueries(Flash):
    """Right, at lower precision."""

    def scores(self, batch, q, k):
        scaled = (q * batch.sm_scale).to(batch.dtype).float()
        return super().scores(batch, scaled / batch.sm_scale, k)


class Eager(Flash):
    """Right, with every intermediate tensor in 16 bits."""

    rope_dtype = None

    def scores(self, batch, q, k):
        scores = (q @ (k * batch.k_scale).to(batch.dtype).float().mT).to(batch.dtype) * batch.sm_scale
        cap = batch.logits_soft_cap
        return (cap * torch.tanh(scores / cap) if cap else scores).float()

    def softmax(self, batch, scores, v, sinks):
        logits = torch.cat([scores, sinks], dim=-1)
        weights = logits.softmax(-1).nan_to_num()[..., :-1].to(batch.dtype).float()
        return weights @ v, logits.logsumexp(-1, keepdim=True).to(batch.dtype).float()


class DropsLastKey(Flash):
    def hidden(self, batch, rows, keys):
        return super().hidden(batch, rows, keys) | ((keys == len(keys) - 1) & (len(keys) > 1))


class DropsKey100(Flash):
    def hidden(self, batch, rows, keys):
        return super().hidden(batch, rows, keys) | (keys == 100)


class EagerDropsKey100(Eager, DropsKey100):
    pass


class DropsFullLastPage(Flash):
    """As with a last page length of len % page_size."""

    def hidden(self, batch, rows, keys):
        n, size = len(keys), batch.page_size
        return super().hidden(batch, rows, keys) | ((keys >= n - size) & (n % size == 0 and n > size > 1))


class RemembersQueries(Flash):
    def plan(self, batch):
        self.result = super().run(batch)

    def run(self, batch):
        return self.result


class AppendsToSlot0(Flash):
    def slots(self, batch):
        page, slot = super().slots(batch)
        return page, slot * 0


class AppendsToEveryLayer(Flash):
    def append(self, batch):
        super().append(batch)
        for pool in batch.cache.pools:
            pool[:] = pool[:, batch.layer, None].clone()


def plain(batch):
    return Flash().run(batch)[0]


def raises(batch):
    raise RuntimeError("no such \x1b[31mkernel [bold]")


def declines(batch):
    raise checksame.Unsupported("not today")
