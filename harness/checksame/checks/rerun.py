"""A second run of the same plan on the same inputs gives the same result."""

from checksame.checks.trial import Trial
from checksame.checks.variants import judge_same
from checksame.judge.verdict import Measure


def check(trial: Trial) -> Measure:
    again = Trial(trial.problem, trial.backend, trial.batch, trial.backend.run, watch_inputs=False)
    return judge_same(trial, again, "rerun", "in a second run")
