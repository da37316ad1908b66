"""One plan serves every layer: a second run, on other queries, keys and values, is right too."""

from dataclasses import replace

from checksame.checks.output import judge_output
from checksame.checks.results import Measure
from checksame.checks.trial import Trial


def check(trial: Trial) -> Measure:
    problem = trial.problem.of_another_layer

    def judge_run() -> Measure:
        return judge_output(problem, trial.contract, trial.backend.run(trial.batch).out)

    trial.batch.refill(problem.tokens)
    try:
        measure = judge_run()
        if not measure.wrong:
            return measure
        # The other values may only have brought out a fault that the first ones hid.
        trial.backend.plan(trial.batch)
        if judge_run().wrong:
            verdict = "it is wrong on a fresh plan too, so reusing the plan is not the cause"
        else:
            verdict = "it is right on a fresh plan"
        return replace(
            measure, fault=f"with other queries and another layer's cache, {measure.fault}\n{verdict}"
        )
    finally:
        trial.batch.refill(trial.problem.tokens)
