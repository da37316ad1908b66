"""Sets the fuzzer on a mutant, as it would be set on any user's kernel."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from checksame.checks import Finding
from checksame.errors import ChecksameError
from checksame.fuzz import Budget, Campaign
from checksame.mutants.edited import Edited
from checksame.mutants.kinds import Mutant
from checksame.mutants.rivals import HANG_SECONDS
from checksame.running.isolation import IsolatedRunner
from checksame.running.pool import default_jobs
from checksame.running.runner import Runner
from checksame_kernels import unavailable_reason


@dataclass(frozen=True)
class Hunt:
    mutant: Mutant
    examples: int  # up to the first failure
    seconds: float
    finding: Finding | None
    false_alarm: bool = False  # the right kernel fails the finding's case too

    @property
    def caught(self) -> bool:
        return self.finding is not None and not self.false_alarm


def require_runnable(mutants: Sequence[Mutant], device: torch.device) -> None:
    if any(issubclass(m.kernel, Edited) for m in mutants) and (reason := unavailable_reason(device)):
        raise ChecksameError(f"the cuda-* mutants cannot run: {reason}")


def hunt(mutant: Mutant, device: torch.device, seconds: float, seed: int) -> Hunt:
    """Fuzz one mutant on a CPU, with the workers that `checksame fuzz` would use."""
    if issubclass(mutant.kernel, Edited):
        mutant.kernel(device).compile(device)
    budget = Budget(seconds=seconds, shrink_seconds=0, findings=1)
    with IsolatedRunner([mutant.kernel], str(device), known=[], timeout=HANG_SECONDS) as runner:
        jobs = default_jobs(runner) if runner.device.type == "cpu" else 1  # a GPU's take longer to start
        summary = Campaign(runner, budget, seed, jobs=jobs).run()
    if summary.cut_short == "interrupted":
        raise KeyboardInterrupt
    if not summary.groups:
        return Hunt(mutant, summary.examples, summary.seconds, None)
    first = summary.groups[0]
    control = Runner([mutant.original], str(device), known=[]).run(first.finding.case, explain=False)
    return Hunt(mutant, first.example, first.seconds, first.finding, bool(control.with_outcome("fail")))
