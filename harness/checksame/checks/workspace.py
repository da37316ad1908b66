"""The kernel assumes nothing of what its workspace holds before the plan."""

from checksame.checks.trial import NotApplicable, Trial
from checksame.checks.variants import judge_same
from checksame.judge.verdict import Measure


def check(trial: Trial) -> Measure:
    backend = trial.backend
    if not backend.accepts("workspace"):
        raise NotApplicable("takes no workspace=")
    if trial.contract.zeroed_workspace:
        raise NotApplicable("declares zeroed_workspace")
    backend.workspace.fill_(0xFF)  # NaN as any float, and -1 as any integer
    try:
        dirty = Trial(trial.problem, backend, trial.batch, watch_inputs=False)
    finally:
        backend.workspace.zero_()
    return judge_same(trial, dirty, "rerun", "with a dirty workspace")
