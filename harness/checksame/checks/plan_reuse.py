"""One plan serves every layer: a second run, on other queries, is right too."""

from checksame.checks.output import judge_output
from checksame.checks.results import Measure
from checksame.checks.trial import Trial


def check(trial: Trial) -> Measure:
    problem = trial.problem.with_other_queries
    trial.batch.set_queries(problem.tokens.q)
    try:
        return judge_output(problem, trial.contract, trial.backend.run(trial.batch).out)
    finally:
        trial.batch.set_queries(trial.problem.tokens.q)
