"""A plan and a run leave the queries, the cache and the page table as they were."""

from collections.abc import Collection

import torch
from torch import Tensor

from checksame.basics.tensors import bits
from checksame.checks.trial import Trial
from checksame.judge.verdict import Measure
from checksame.problem.describe import count


def check(trial: Trial) -> Measure:
    current = trial.batch.inputs()
    now = current if trial.problem.case.pointers else trial.inputs  # pages are gathered anew
    pairs = {
        name: (bits(now[name]), bits(was)) for name, was in trial.inputs_before.items() if name in current
    }
    changes = [
        f"{count(int((after != before).sum()), 'element')} of {name}"
        for (name, (after, before)), differs in zip(pairs.items(), _differ(pairs.values()), strict=True)
        if differs
    ]
    return Measure(f"the kernel changed its inputs: {', '.join(changes)}" if changes else None)


def _differ(pairs: Collection[tuple[Tensor, Tensor]]) -> list[bool]:
    if not any(a.is_cuda for a, _ in pairs):
        return [not torch.equal(a, b) for a, b in pairs]
    return torch.stack([(a != b).any() for a, b in pairs]).tolist()  # one wait for the device
