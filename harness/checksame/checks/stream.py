"""The kernel runs on the current stream: it waits for queries that are still being written there."""

from functools import cache

import torch

from checksame.backends.kernel import Output
from checksame.checks.trial import NotApplicable, Trial
from checksame.checks.variants import judge_same
from checksame.judge.verdict import Measure
from checksame.problem import Batch

_DELAY_CYCLES = 2_000_000  # about a millisecond


def check(trial: Trial) -> Measure:
    device, q = trial.problem.device, trial.problem.tokens.q
    if device.type != "cuda":
        raise NotApplicable("needs a GPU")

    def run_late(batch: Batch) -> Output:
        batch.set_queries(torch.full_like(q, torch.nan))
        torch.cuda.synchronize(device)
        try:
            with torch.cuda.stream(_side_stream(device)):
                torch.cuda._sleep(_DELAY_CYCLES)
                batch.set_queries(q)
                return trial.backend.run(batch)
        finally:
            batch.set_queries(q)

    late = Trial(trial.problem, trial.backend, trial.batch, run_late, watch_inputs=False)
    return judge_same(trial, late, "rerun", "on a side stream")


@cache
def _side_stream(device: torch.device) -> "torch.cuda.Stream":
    """Return the one side stream. More would cost memory, which the allocator keeps apart for each."""
    return torch.cuda.Stream(device)
