"""Check that the log-sum-exp is within its error bound, in the base that the backend declares."""

from checksame.checks.trial import NotApplicable, Trial
from checksame.judge.verdict import Measure


def check(trial: Trial) -> Measure:
    if trial.output.lse is None:
        raise NotApplicable("returns no LSE")
    return trial.problem.judge(trial.contract).lse(trial.output.lse)
