"""A plan and a run leave the queries, the cache and the page table as they were."""

import torch

from checksame.checks.trial import Trial
from checksame.judge.verdict import Measure
from checksame.problem.describe import count


def check(trial: Trial) -> Measure:
    changes = [
        f"{count(int(torch.ne(*trial.input_bits[name]).sum()), 'element')} of {name}"
        for name in trial.readings.changed
    ]
    return Measure(f"the kernel changed its inputs: {', '.join(changes)}" if changes else None)
