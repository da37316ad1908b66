"""A plan and a run leave the queries, the cache and the page table as they were."""

import torch

from checksame.checks.results import Measure
from checksame.checks.trial import Trial
from checksame.problem.describe import count
from checksame.problem.tensors import bits


def check(trial: Trial) -> Measure:
    now = trial.batch.inputs() if trial.problem.case.pointers else trial.inputs  # pages are gathered anew
    changes = []
    for name, before in trial.inputs_before.items():
        if not torch.equal(bits(now[name]), bits(before)):
            changes.append(f"{count(int((bits(now[name]) != bits(before)).sum()), 'element')} of {name}")
    return Measure(f"the kernel changed its inputs: {', '.join(changes)}" if changes else None)
