"""One plan serves every layer: a second run, on other queries, keys and values, is right too."""

from dataclasses import replace

from checksame.checks.trial import Problem, Trial
from checksame.judge.verdict import Measure


def check(trial: Trial) -> Measure:
    first, layer = trial.problem, trial.problem.of_another_layer
    try:
        measure = _run_on(trial, layer)
        if not measure.wrong:
            return measure
        # The other values may only have brought out a fault that the first ones hid.
        if _run_on(trial, layer, planned_on=layer).wrong:
            return _failed(measure, "it is wrong on a fresh plan too, so reusing the plan is not the cause")
        if not _run_on(trial, layer, planned_on=first).wrong:
            return _failed(measure, "it is right on a fresh plan")

        # A plan that has never run is tied to its keys already: an adapter's choice, and no stale state.
        _run_on(trial, first, planned_on=first)
        measure = _run_on(trial, first.with_other_queries)
        if measure.wrong:
            return replace(measure, fault=f"with other queries, {measure.fault}\nit is right on a fresh plan")
        return replace(measure, notes=("its plan keeps the keys and values, so it serves only one layer",))
    finally:
        trial.batch.refill(first.tokens)


def _run_on(trial: Trial, problem: Problem, planned_on: Problem | None = None) -> Measure:
    if planned_on:
        trial.batch.refill(planned_on.tokens)
        trial.backend.plan(trial.batch)
    trial.batch.refill(problem.tokens)
    return problem.judge(trial.contract).output(trial.backend.run(trial.batch).out)


def _failed(measure: Measure, verdict: str) -> Measure:
    return replace(measure, fault=f"with other queries and another layer's cache, {measure.fault}\n{verdict}")
