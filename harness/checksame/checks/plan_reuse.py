"""One plan serves every layer: a second run, on other queries, is right too."""

from dataclasses import replace

from checksame.checks.output import judge_output
from checksame.checks.results import Measure
from checksame.checks.trial import Trial


def check(trial: Trial) -> Measure:
    problem = trial.problem.with_other_queries

    def judge_run() -> Measure:
        return judge_output(problem, trial.contract, trial.backend.run(trial.batch).out)

    trial.batch.set_queries(problem.tokens.q)
    try:
        measure = judge_run()
        if not measure.wrong:
            return measure
        # The other queries may only have brought out a fault that the first ones hid.
        trial.backend.plan(trial.batch)
        if judge_run().wrong:
            verdict = "it is wrong on a fresh plan too, so reusing the plan is not the cause"
        else:
            verdict = "it is right on a fresh plan"
        return replace(measure, fault=f"with other queries, {measure.fault}\n{verdict}")
    finally:
        trial.batch.set_queries(trial.problem.tokens.q)
