"""An append stores the new tokens in the cache's format, and changes nothing else in any layer.

Plain and fp8 caches must hold the expected bits. In a packed format the writer chooses its own scales,
so each value must read back within one rounding.
"""

import numpy as np
import torch
from torch import Tensor

from checksame.attention.formats.packed import PackedCache
from checksame.backends.kernel import Backend
from checksame.basics.hashing import hash_places, normals
from checksame.basics.tensors import bits, differ, ragged, to_device
from checksame.checks.trial import NotApplicable, Problem, Trial
from checksame.judge.explain.words import spans
from checksame.judge.verdict import Measure
from checksame.problem import Batch
from checksame.problem.describe import count

_SLACK = 1.01  # for a quotient that lies next to a tie


def check(trial: Trial) -> Measure:
    return check_writer(trial.problem, trial.backend)


def check_writer(problem: Problem, backend: Backend) -> Measure:
    """Run and judge the backend's append. This needs no attention kernel."""
    if not backend.has("append"):
        raise NotApplicable("has no append")
    if any(request.queries > request.keys for request in problem.case.requests):
        raise NotApplicable("a request has more queries than keys")
    problem = problem.rearranged(keep_unlisted=True)
    batch, whole = problem.batch(appended=False), problem.batch()
    if not is_packed(batch):
        backend.append(batch)
    elif fault := append_packed(batch, backend):
        return Measure(fault)
    first = batch.case.first_page
    pools = zip(batch.cache_memory(), whole.cache_memory(), strict=True)
    if not any(differ((got[first:], want[first:]) for got, want in pools)):
        return Measure()
    stored = zip("KV", batch.read_back(), whole.read_back(), strict=True)
    faults = (_first_wrong(name, batch, bits(got) != bits(want), got, want) for name, got, want in stored)
    return Measure(next(filter(None, faults), None) or _strays(batch, whole))


def is_packed(batch: Batch) -> bool:
    return isinstance(batch.case.attention.cache, PackedCache)


def append_packed(batch: Batch, backend: Backend) -> str | None:
    """Have the backend quantise the new tokens, and judge them. Then store the case's own bytes there."""
    form, new = batch.case.attention.cache, batch.host.new_keys()
    assert isinstance(form, PackedCache)
    own = batch.k_new.clone(), batch.v_new.clone()
    _move_off_the_grid(batch)
    sources = [batch.k_new.float() / form.scale("k"), batch.v_new.float() / form.scale("v")]
    try:
        backend.append(batch)
    finally:
        batch.k_new.copy_(own[0])
        batch.v_new.copy_(own[1])
    index = to_device(new, batch.device)
    for name, stored, source in zip(
        "KV" if batch.case.kind == "paged" else "K", batch.read_back(), sources, strict=False
    ):
        got = stored[index]
        wrong = ~((got - source).abs() <= form.rounding(source) * _SLACK)
        if fault := _first_wrong(name, batch, wrong, got, source, new):
            return (
                f"{fault}\nthat is more than one rounding to {form.name}, after the stored scale is applied"
            )
    batch.store(new)
    return None


def _move_off_the_grid(batch: Batch) -> None:
    """Change each new value by some percent, so that the writer has to round it."""
    rows = to_device(hash_places(batch.case.seed, "append", batch.host.positions), batch.device)
    batch.k_new.mul_(normals(rows, *batch.k_new.shape[1:]) / 16 + 1)
    mla = batch.case.kind == "mla"
    batch.v_new.copy_(
        batch.k_new[..., : batch.v_dim]
        if mla
        else batch.v_new * (normals(~rows, *batch.v_new.shape[1:]) / 16 + 1)
    )


def _first_wrong(
    name: str, batch: Batch, wrong: Tensor, got: Tensor, want: Tensor, keys: np.ndarray | None = None
) -> str | None:
    """Describe the wrong elements of [rows, heads, dim]. Row i is key `keys[i]`, by default key i."""
    rows = wrong.flatten(1).any(1).nonzero().flatten().tolist()
    if not rows:
        return None
    bad = rows if keys is None else keys[rows].tolist()
    request, position = ragged(batch.case.kv_lens)
    key, head, channel = bad[0], *wrong[rows[0]].nonzero()[0].tolist()
    own = [int(position[k]) for k in bad if request[k] == request[key]]
    found, expected = (float(x[rows[0], head, channel].float()) for x in (got, want))
    return (
        f"after the append, {name} reads back wrong for {count(len(bad), 'token')}: "
        f"{spans(own)} of request {request[key]}{' and more' if len(own) < len(bad) else ''}\n"
        f"first at page {batch.host.key_page[key]}, slot {batch.host.key_slot[key]}, head {head}, "
        f"channel {channel}: {found:.6g}, expected {expected:.6g}"
    )


def _strays(batch: Batch, whole: Batch) -> str | None:
    first = batch.case.first_page
    pools = zip(batch.cache_memory(), whole.cache_memory(), strict=True)
    changed = torch.stack([(bits(got[first:]) != bits(want[first:])).sum(1) for got, want in pools]).sum(0)
    pages = (changed.nonzero().flatten() + first).tolist()
    if not pages:
        return None
    return (
        f"the append changed {count(int(changed.sum()), 'element')} outside its slots, in page {spans(pages)}"
    )
