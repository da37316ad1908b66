"""An append stores the new tokens bit for bit, and changes nothing else in any layer."""

import torch
from torch import Tensor

from checksame.basics.tensors import bits, ragged
from checksame.checks.trial import NotApplicable, Trial
from checksame.judge.explain.words import spans
from checksame.judge.verdict import Measure
from checksame.problem import Batch
from checksame.problem.describe import count


def check(trial: Trial) -> Measure:
    problem, case = trial.problem, trial.problem.case
    if not trial.backend.has("append"):
        raise NotApplicable("has no append")
    if any(request.queries > request.keys for request in case.requests):
        raise NotApplicable("a request has more queries than keys")
    batch = problem.batch(appended=False)
    trial.backend.append(batch)
    whole = problem.batch()
    return Measure(_read_back(batch, whole) or _strays(batch, whole))


def _differ(got: Tensor, want: Tensor) -> Tensor:
    return bits(got) != bits(want)


def _read_back(batch: Batch, whole: Batch) -> str | None:
    for name, got, want in zip("KV", batch.unpaged(), whole.unpaged(), strict=True):
        wrong = _differ(got, want)
        keys = wrong.flatten(1).any(1).nonzero().flatten().tolist()
        if keys:
            request, position = ragged(batch.case.kv_lens)
            key, head, channel = keys[0], *wrong[keys[0]].nonzero()[0].tolist()
            page, slot = batch.host.key_page[key], batch.host.key_slot[key]
            own = [int(position[k]) for k in keys if request[k] == request[key]]
            found, expected = (float(x[key, head, channel].float()) for x in (got, want))
            return (
                f"after the append, {name} reads back wrong for {count(len(keys), 'token')}: "
                f"{spans(own)} of request {request[key]}{' and more' * (len(own) < len(keys))}\n"
                f"first at page {page}, slot {slot}, head {head}, channel {channel}: "
                f"{found:.6g}, expected {expected:.6g}"
            )
    return None


def _strays(batch: Batch, whole: Batch) -> str | None:
    first = batch.case.first_page
    pools = zip(batch.cache_memory(), whole.cache_memory(), strict=True)
    changed = torch.stack([_differ(got[first:], want[first:]).sum(1) for got, want in pools]).sum(0)
    pages = (changed.nonzero().flatten() + first).tolist()
    if not pages:
        return None
    return (
        f"the append changed {count(int(changed.sum()), 'element')} outside its slots, in page {spans(pages)}"
    )
