"""Faults in how a top-k kernel turns its lists into addresses, and reads packed tokens there."""

import math

import torch
from torch import Tensor

from checksame.backends import Contract
from checksame.backends.adapters.common import ANY_LENGTHS
from checksame.basics.tensors import FP8
from checksame.mutants.kinds import Kind, mutant
from checksame.problem import Batch


class Gather:
    """A right top-k MLA kernel that reads the pools' own bytes."""

    contract = Contract(
        **ANY_LENGTHS,
        paged=False,
        mla=True,
        top_k=True,
        extra_pool=True,
        repeated_keys=True,
        requires="top_k",
        cache_formats=("fp8_ds_mla", "fp8_v4"),
        mla_dims=((576, 512), (512, 512)),
        mla_options="sinks",
    )

    def run(self, batch: Batch) -> tuple[Tensor, Tensor]:
        pools = [(batch.k_cache, self.slots(batch), batch.topk_lens)]
        if batch.extra_cache is not None:
            pools.append((batch.extra_cache, batch.extra_topk_slots, batch.extra_topk_lens))
        gathered = [self.gather(batch, *pool) for pool in pools]
        rows, valid = (torch.cat(parts, dim=1) for parts in zip(*gathered, strict=True))
        scores = batch.q.float() @ rows.mT * batch.sm_scale  # [tokens, heads, entries]
        scores.masked_fill_(~valid[:, None], -math.inf)
        lse = scores.logsumexp(-1)
        if batch.sinks is not None:
            lse = lse.logaddexp(batch.sinks)
        weights = (scores - lse.nan_to_num(nan=math.nan, neginf=0)[..., None]).exp()
        return (weights @ rows[..., : batch.v_dim]).to(batch.dtype), lse

    def slots(self, batch: Batch) -> Tensor:
        return batch.topk_slots

    def gather(self, batch: Batch, cache: Tensor, slots: Tensor, lens: Tensor) -> tuple[Tensor, Tensor]:
        """Return the listed rows [tokens, entries, dim], and which entries count."""
        valid = self.valid(slots, lens)
        page, offset = self.place(batch, cache, slots.clamp(min=0).long())
        return self.cleared(self.rows(batch, cache, page % len(cache), offset % cache.shape[1]), valid), valid

    def valid(self, slots: Tensor, lens: Tensor) -> Tensor:
        return (slots >= 0) & (torch.arange(slots.shape[1], device=slots.device) < lens[:, None])

    def place(self, batch: Batch, cache: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        return slots // cache.shape[1], slots % cache.shape[1]

    def cleared(self, rows: Tensor, valid: Tensor) -> Tensor:
        return rows.where(valid[..., None], 0)

    def rows(self, batch: Batch, cache: Tensor, page: Tensor, offset: Tensor) -> Tensor:
        if not batch.cache_format:
            return cache[page, offset, 0].float()
        if batch.cache_format == "fp8_ds_mla":
            token = cache[page, offset, 0]
            codes, rope, scales = token[..., :512], token[..., 528:], self.scales_656(cache, page, offset)
        else:
            values = cache.flatten(1)[:, : cache.shape[1] * 576].unflatten(1, (-1, 576))[page, offset]
            codes, rope, scales = values[..., :448], values[..., 448:], self.scales_584(cache, page, offset)
        latent = _read_as(codes, FP8).unflatten(-1, (scales.shape[-1], -1)) * scales[..., None]
        return torch.cat([latent.flatten(-2), _read_as(rope, torch.bfloat16)], dim=-1)

    def scales_656(self, cache: Tensor, page: Tensor, offset: Tensor) -> Tensor:
        return _read_as(cache[page, offset, 0, 512:528], torch.float32)

    def scales_584(self, cache: Tensor, page: Tensor, offset: Tensor) -> Tensor:
        exponents = cache.flatten(1)[:, cache.shape[1] * 576 :].unflatten(1, (-1, 8))
        return (exponents[page, offset, :7].float() - 127).exp2()


def _read_as(raw: Tensor, dtype: torch.dtype) -> Tensor:
    return raw.contiguous().view(dtype).float()


@mutant(Kind.MASK)
class GatherTakesPositionsForSlots(Gather):
    """Takes a list's positions for physical slots, as if each request began the pool."""

    def slots(self, batch: Batch) -> Tensor:
        return batch.topk_indices


@mutant(Kind.MASK)
class GatherCountsMinusOne(Gather):
    """Clamps an entry of -1 to slot 0, and then forgets to mask it."""

    def valid(self, slots: Tensor, lens: Tensor) -> Tensor:
        return super().valid(slots.clamp(min=0), lens)


@mutant(Kind.MASK)
class GatherSkipsTileByFirstEntry(Gather):
    """Skips a tile of 64 entries if its first entry is -1."""

    def valid(self, slots: Tensor, lens: Tensor) -> Tensor:
        first = torch.arange(slots.shape[1], device=slots.device) // 64 * 64
        return super().valid(slots, lens) & (slots[:, first] >= 0)


@mutant(Kind.MASK)
class GatherCountsRepeatOnce(Gather):
    """Drops an entry that names the same slot as the entry before it."""

    def valid(self, slots: Tensor, lens: Tensor) -> Tensor:
        return super().valid(slots, lens) & (slots.diff(prepend=slots[:, :1] - 1) != 0)


@mutant(Kind.UNUSED)
class GatherWeighsInvalidRowsByZero(Gather):
    """Loads slot 0 for an entry of -1, and relies on its weight of 0."""

    def cleared(self, rows: Tensor, valid: Tensor) -> Tensor:
        return rows


@mutant(Kind.STRIDE)
class GatherSecondPoolTakesFirstPageSize(Gather):
    """Divides the second pool's slots by the first pool's page size."""

    def place(self, batch: Batch, cache: Tensor, slots: Tensor) -> tuple[Tensor, Tensor]:
        return slots // batch.page_size, slots % batch.page_size


@mutant(Kind.STRIDE)
class GatherScalesOfFirstSlot(Gather):
    """Gives every 656-byte token the scales of its page's first token."""

    def scales_656(self, cache: Tensor, page: Tensor, offset: Tensor) -> Tensor:
        return super().scales_656(cache, page, torch.zeros_like(offset))


@mutant(Kind.STRIDE)
class GatherScalesUnpadded(Gather):
    """Steps through a page's scales by 7 bytes for each 584-byte token, not 8."""

    def scales_584(self, cache: Tensor, page: Tensor, offset: Tensor) -> Tensor:
        exponents = cache.flatten(1)[:, cache.shape[1] * 576 :][:, : cache.shape[1] * 7]
        return (exponents.unflatten(1, (-1, 7))[page, offset].float() - 127).exp2()
