"""Check that the log-sum-exp is within its error bound, in the base that the backend declares."""

from dataclasses import replace

from checksame.checks.trial import NotApplicable, Trial
from checksame.judge.verdict import Measure


def check(trial: Trial) -> Measure:
    if trial.output.lse is None:
        raise NotApplicable("returns no LSE")
    problem, contract = trial.problem, trial.contract
    measure = trial.judge.lse(trial.output.lse, trial.readings.lse)
    if measure.wrong and problem.tokens.sinks is not None:
        other = replace(contract, lse_sinks=not contract.lse_sinks)
        if not problem.judge(other).lse(trial.output.lse).wrong:
            how = "with" if other.lse_sinks else "without"
            hint = f"it is right {how} the sinks; declare lse_sinks={other.lse_sinks} if that is meant"
            return replace(measure, fault=f"{measure.fault}\n{hint}")
    return measure
