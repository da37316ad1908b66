"""Top-k MLA and attention on quantised caches, straight from the manual's byte layouts.

It shares no code with the harness's formats. A faulty kernel overrides one step.
"""

import torch

import checksame

FP8 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])
LENGTHS = dict.fromkeys(("no_keys", "no_queries", "more_queries_than_keys"), True)


def as_floats(raw, dtype):
    return raw.contiguous().view(dtype).float()


def attend(scores, v, sinks):
    """scores [..., heads, keys] and v [..., keys, dim]"""
    lse = scores.logsumexp(-1)
    lse = lse if sinks is None else torch.logaddexp(lse, sinks.expand_as(lse))
    return (scores - lse[..., None]).exp().nan_to_num(nan=0) @ v, lse


@checksame.backend(
    paged=False,
    mla=True,
    top_k=True,
    extra_pool=True,
    requires="top_k",
    cache_formats=("fp8_ds_mla", "fp8_v4"),
    mla_dims=((576, 512), (512, 512)),
    mla_options="sinks",
    **LENGTHS,
)
class TopK:
    def run(self, batch):
        pools = [(batch.k_cache, batch.topk_slots, batch.topk_lens)]
        if batch.extra_cache is not None:
            pools.append((batch.extra_cache, batch.extra_topk_slots, batch.extra_topk_lens))
        valid = [self.valid(slots, lens) for _, slots, lens in pools]
        rows = [self.rows(batch, cache, slots.clamp(min=0).long()) for cache, slots, _ in pools]
        valid, rows = torch.cat(valid, 1), torch.cat(rows, 1)
        rows = self.without_invalid(rows, valid)
        scores = batch.q.float() @ rows.transpose(1, 2) * batch.sm_scale
        out, lse = attend(
            scores.masked_fill(~valid[:, None], -torch.inf), rows[..., : batch.v_dim], batch.sinks
        )
        return out.to(batch.dtype), lse

    def valid(self, slots, lens):
        return (slots >= 0) & (torch.arange(slots.shape[1]) < lens[:, None])

    def without_invalid(self, rows, valid):
        return rows.where(valid[..., None], 0)

    def rows(self, batch, cache, slots):
        page, offset = slots // cache.shape[1], slots % cache.shape[1]
        if not batch.cache_format:
            return cache[page, offset, 0].float()
        if batch.cache_format == "fp8_ds_mla":
            raw = cache[page, offset, 0]
            scales = self.ds_scales(cache, page, offset).repeat_interleave(128, -1)
            return torch.cat(
                [as_floats(raw[..., :512], FP8) * scales, as_floats(raw[..., 528:], torch.bfloat16)], -1
            )
        flat, page = cache.flatten(1), page[..., None]
        raw = flat[page, offset[..., None] * 576 + torch.arange(576)]
        exponents = flat[page, cache.shape[1] * 576 + offset[..., None] * 8 + torch.arange(7)]
        scales = (exponents.float() - 127).exp2().repeat_interleave(64, -1)
        return torch.cat(
            [as_floats(raw[..., :448], FP8) * scales, as_floats(raw[..., 448:], torch.bfloat16)], -1
        )

    def ds_scales(self, cache, page, offset):
        return as_floats(cache[page, offset, 0, 512:528], torch.float32)


class RoundsAsFlashMla(TopK):
    """Right: it rounds each scale to bf16, and then code * scale."""

    def ds_scales(self, cache, page, offset):
        return super().ds_scales(cache, page, offset).to(self.dtype).float()

    def rows(self, batch, cache, slots):
        self.dtype = batch.dtype
        return super().rows(batch, cache, slots).to(batch.dtype).float()


@checksame.backend(
    fp8_cache=True,
    fp8_query=True,
    cache_formats=("fp8_per_token_head", "int8_per_token_head", "nvfp4"),
    sinks=True,
    **LENGTHS,
)
class Paged:
    def run(self, batch):
        outs, lses = [], []
        for i, (m, n) in enumerate(zip(batch.case.qo_lens, batch.case.kv_lens, strict=True)):
            page, offset = (
                batch.block_table[i].long()[torch.arange(n) // batch.page_size],
                torch.arange(n) % batch.page_size,
            )
            k, v = (
                x.repeat_interleave(batch.case.group, 1).transpose(0, 1)
                for x in self.read(batch, page, offset)
            )
            q = self.queries(batch)[batch.qo_indptr[i] :][:m].transpose(0, 1)
            scores = q @ k.transpose(1, 2) * batch.sm_scale
            scores = scores.masked_fill(~self.seen(batch, i), -torch.inf)
            out, lse = self.attend(batch, scores, v, None if batch.sinks is None else batch.sinks[:, None])
            outs.append(out.transpose(0, 1))
            lses.append(lse.T)
        return torch.cat(outs).to(batch.dtype), torch.cat(lses)

    def seen(self, batch, request):
        return batch.mask(request)

    def attend(self, batch, scores, v, sinks):
        return attend(scores, v, sinks)

    def queries(self, batch):
        return batch.q.float() * batch.q_scale

    def scales(self, batch):
        return batch.k_scales, batch.v_scales

    def read(self, batch, page, offset):
        halves = zip(
            (batch.k_cache, batch.v_cache), self.scales(batch), (batch.k_scale, batch.v_scale), strict=True
        )
        for cache, scales, tensor_scale in halves:
            raw = cache.view(torch.uint8)[page, offset]
            if batch.cache_format == "nvfp4":
                codes = E2M1[torch.stack([raw & 15, raw >> 4], -1).flatten(-2).long()]
                own = as_floats(scales.view(torch.uint8)[page, offset], FP8).repeat_interleave(16, -1)
                yield codes * own * tensor_scale
            else:
                yield as_floats(raw, cache.dtype) * (
                    tensor_scale if scales is None else scales[page, offset, :, None]
                )


@checksame.backend(
    fp8_cache=True, fp8_query=True, requires="fp8_cache", precision="fp8", sinks=True, **LENGTHS
)
class Fp8Products(Paged):
    """Right in its class: it rounds q, and the weights with no factor, to e4m3."""

    def queries(self, batch):
        return batch.q.float().clamp(-448, 448).to(FP8).float() * batch.q_scale

    def attend(self, batch, scores, v, sinks):
        lse = attend(scores, v, sinks)[1]
        top = torch.cat([scores, torch.full((*scores.shape[:2], 1), -1e30)], -1).amax(-1, keepdim=True)
        total = self.weigh((scores - top).exp().to(FP8).float(), v)
        return total * (top - lse[..., None]).exp().nan_to_num(posinf=0), lse

    def weigh(self, weights, v):
        return weights @ v


def write_per_token(batch, largest, to_code):
    page = batch.block_table[batch.batch_indices.long(), batch.positions.long() // batch.page_size].long()
    offset = batch.positions.long() % batch.page_size
    for new, cache, scales in (
        (batch.k_new, batch.k_cache, batch.k_scales),
        (batch.v_new, batch.v_cache, batch.v_scales),
    ):
        scale = (new.float().abs().amax(-1) / largest).clamp(min=1e-6)
        cache[page, offset], scales[page, offset] = to_code(new.float() / scale[..., None]), scale


@checksame.backend(cache_formats="int8_per_token_head", requires="int8_per_token_head")
class Int8Writer:
    def append(self, batch):
        write_per_token(batch, 127, lambda x: x.round().to(torch.int8))
