"""Check that every element of the output is within its error bound."""

from checksame.checks.trial import Trial
from checksame.judge.verdict import Measure


def check(trial: Trial) -> Measure:
    return trial.judge.output(trial.output.out, trial.out_dtype, trial.readings.output)
