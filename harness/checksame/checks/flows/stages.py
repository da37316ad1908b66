"""The stages of a serving step before attention. Each does its work, and gives its fault or None."""

import math
from collections.abc import Callable
from dataclasses import fields

import torch
from torch import Tensor

from checksame.attention.rotation import channel_angles, pair_norms
from checksame.backends.kernel import Backend
from checksame.basics.tensors import FP8_MAX, bits, differ, narrow_to, to_device
from checksame.checks.flows.sequences import Projection, Sequences, StepBatch
from checksame.judge.compare import Comparison
from checksame.judge.explain.words import spans
from checksame.judge.verdict import Measure
from checksame.problem import Rope
from checksame.problem.describe import count
from checksame.reference import rotate
from checksame.serving import Metadata, MetadataBuffers, split_qkv

Ask = Callable[[str, StepBatch], bool]  # has the backend do an optional step, and says whether it could
_ANGLE = 2.0**-18  # the relative error of an fp32 angle, and the absolute one of its fast sine


def metadata(batch: StepBatch, backend: Backend, buffers: MetadataBuffers) -> str | None:
    """Check the backend's page-table arrays. If they are right, the batch uses them from here on."""
    if backend.has("step_metadata"):
        built = backend.call("step_metadata", batch)
    else:
        built = buffers.fill(batch.block_table, batch.cached_lens, batch.new_lens, batch.page_size)
    arrays = {}
    for name in (item.name for item in fields(Metadata)):
        got, want = getattr(built, name, None), getattr(batch, name)
        if not isinstance(got, Tensor) or got.ndim != 1 or len(got) < len(want):
            return f"{name} must be a tensor of at least {count(len(want), 'entry', 'entries')}"
        if got.dtype != torch.int32:
            return f"{name} has the dtype {got.dtype}; expected torch.int32"
        arrays[name] = got[: len(want)].to(batch.device), want
    for (name, (got, want)), wrong in zip(arrays.items(), differ(arrays.values()), strict=True):
        if wrong:
            entry = int((got != want).nonzero()[0])
            return f"{name}[{entry}] is {int(got[entry])}, expected {int(want[entry])}"
        setattr(batch, name, got)
    return None


def projection(batch: StepBatch, plain: Projection, sequences: Sequences, biased: bool) -> str | None:
    parts = [x.flatten(1) for x in (plain.q, plain.k, plain.v)]
    fused = torch.cat(parts, dim=1)
    bias = sequences.bias(fused.shape[1]) if biased else None
    want = fused.clone() if bias is None else (fused.float() + bias.float()).to(fused.dtype)
    views = split_qkv(fused, batch.q_heads, batch.kv_heads, batch.qk_dim, batch.v_dim, bias)
    if not torch.equal(torch.cat([view.flatten(1) for view in views], dim=1), want):
        return "the views of Q, K and V do not hold the projection plus its bias"
    batch.take(*(view if batch.case.q_layout == "fused" else view.contiguous() for view in views))
    return None


def rope(batch: StepBatch, ask: Ask, setting: Rope, low: bool) -> Measure:
    positions = to_device(batch.host.positions, batch.device)[:, None]
    turned = {"Q": batch.q, "K": batch.k_new}
    before, v = {name: x.double() for name, x in turned.items()}, batch.v_new.clone()
    if not ask("step_rope", batch):
        for x in turned.values():
            x.copy_(rotate(x, positions, setting))
    wanted = {name: rotate(x, positions, setting) for name, x in before.items()}

    def fault_at(low: bool) -> str | None:
        for name, x in turned.items():
            bound = _rope_bound(before[name], wanted[name], positions, setting, x.dtype, low)
            wrong = Comparison(x.double(), wanted[name], bound).errors() > bound
            if fault := _first_wrong(name, batch, wrong, x, wanted[name]):
                return fault
        return _first_wrong(
            "V, which must stay as it is,", batch, bits(batch.v_new) != bits(v), batch.v_new, v
        )

    fault = fault_at(low)
    return Measure(fault, lower_precision=bool(fault) and not fault_at(True))


def _rope_bound(x: Tensor, want: Tensor, at: Tensor, setting: Rope, dtype: torch.dtype, low: bool) -> Tensor:
    """Bound RoPE's error: one rounding. With `low`, the cosines and products may be in 16 bits too."""
    u, tiny = torch.finfo(dtype).eps / 2, torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps
    drift = _ANGLE * (1 + channel_angles(at, setting, x.shape[-1])) + 3 * u * low
    bound = u * want.abs() + drift * pair_norms(x, setting) + tiny
    bound[..., setting.dim or x.shape[-1] :] = 0
    return bound


def append(batch: StepBatch, ask: Ask, sequences: Sequences) -> str | None:
    q = batch.q.clone()
    sources = [(batch.k_new.clone(), batch.k_scale), (batch.v_new.clone(), batch.v_scale)]
    if not ask("append", batch):
        _append_plainly(batch, *(narrow_to(x.float() / scale, batch.kv_dtype) for x, scale in sources))
    new = to_device(batch.host.new_keys(), batch.device)
    stored = [bits(x)[new].view(x.dtype) for x in batch.unpaged()]
    for name, got, (source, scale) in zip("KV", stored, sources, strict=True):
        want = source.float() / scale
        if batch.case.fp8_cache:
            want = want.clamp(-FP8_MAX, FP8_MAX)
            wrong = _miscast(got, want, source.dtype)
        else:
            wrong = bits(got) != bits(source)
        if fault := _first_wrong(f"{name} in the cache", batch, wrong, got, want):
            return fault
    sequences.remember(batch, *stored)
    if (cache := batch.case.attention.cache).quantised:
        # Attention may read the new tokens from either place, so both must hold the same values.
        batch.k_new.copy_(cache.decode(stored[0], "k"))
        batch.v_new.copy_(cache.decode(stored[1], "v"))
    first, model = batch.case.first_page, sequences.model
    pools = [
        (got[first:], want[first:]) for got, want in zip(batch.cache_memory(), model.memory, strict=True)
    ]
    if not any(differ([(batch.q, q), *pools])):
        return None
    changed = _first_wrong("Q, which must stay as it is,", batch, bits(batch.q) != bits(q), batch.q, q)
    return changed or _strays(batch, sequences)


def _append_plainly(batch: StepBatch, k: Tensor, v: Tensor) -> None:
    host, new = batch.host, batch.host.new_keys()
    page, slot = (to_device(x[new], batch.device) for x in (host.key_page, host.key_slot))
    batch.cache.write(page, slot, k, v)
    if pages := batch.cache.pointer_pages:
        for index in set(host.key_page[new].tolist()):
            pages.page(index).copy_(batch.cache.pools[0][index])


def _miscast(got: Tensor, want: Tensor, dtype: torch.dtype) -> Tensor:
    """Find values that are not the nearest in fp8. The quotient may first be rounded to 16 bits."""
    slack = want.abs() * torch.finfo(dtype).eps
    low, high = (narrow_to(x, got.dtype).float() for x in (want - slack, want + slack))
    return ~((low <= got.float()) & (got.float() <= high))


def _strays(batch: StepBatch, sequences: Sequences) -> str | None:
    first, model = batch.case.first_page, sequences.model
    for got, want, pool in zip(batch.cache_memory(), model.memory, model.pools, strict=True):
        page, element = (bits(got[first:]) != bits(want[first:])).nonzero().T
        if len(page):
            layers = (element // math.prod(pool.shape[2:])).unique().tolist()
            where = f"page {spans((page + first).unique().tolist())}"
            if batch.case.layers > 1:
                where = f"layer {spans(layers)} of {where}; it was to write layer {batch.layer}"
            return f"{count(len(page), 'element')} outside the new slots changed, in {where}"
    return None


def _first_wrong(what: str, batch: StepBatch, wrong: Tensor, got: Tensor, want: Tensor) -> str | None:
    for row, head, channel in wrong.nonzero()[:1].tolist():
        found, expected = (float(x[row, head, channel].float()) for x in (got, want))
        return (
            f"{what} is wrong for {int(wrong.flatten(1).any(1).sum())} of {count(len(wrong), 'new token')}\n"
            f"first at request {batch.host.batch_indices[row]}, position {batch.host.positions[row]}, "
            f"head {head}, channel {channel}: {found:.6g}, expected {expected:.6g}"
        )
    return None
