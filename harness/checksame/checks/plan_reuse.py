"""Check that one plan serves every layer: other queries, keys and values, in the same memory or elsewhere."""

from dataclasses import replace

from checksame.checks.trial import Problem, Trial
from checksame.judge.verdict import Measure


def check(trial: Trial) -> Measure:
    first, layer = trial.problem, trial.problem.of_another_layer
    try:
        measure = _run_in_place(trial, layer)
        if not measure.wrong:
            return max(measure, _run_elsewhere(trial), key=lambda each: each.severity)
        # The other values may only have brought out a fault that the first ones hid.
        if _run_in_place(trial, layer, planned_on=layer).wrong:
            return _failed(measure, "it is wrong on a fresh plan too, so reusing the plan is not the cause")
        if not _run_in_place(trial, layer, planned_on=first).wrong:
            return _failed(measure, "it is right on a fresh plan")

        # Even a plan that has never run is tied to its keys: `plan` copies them. That is not stale state.
        _run_in_place(trial, first, planned_on=first)
        measure = _run_in_place(trial, first.with_other_queries)
        if measure.wrong:
            return replace(measure, fault=f"with other queries, {measure.fault}\nit is right on a fresh plan")
        return replace(measure, tolerated="its plan keeps the keys and values, so it serves only one layer")
    finally:
        trial.batch.refill(first.tokens)


def _run_in_place(trial: Trial, problem: Problem, planned_on: Problem | None = None) -> Measure:
    """Run on `problem`'s values in the trial's memory; with `planned_on`, after a fresh plan on those."""
    if planned_on:
        trial.batch.refill(planned_on.tokens)
        trial.backend.plan(trial.batch)
    trial.batch.refill(problem.tokens)
    return problem.judge(trial.contract).output(trial.backend.run(trial.batch).out)


def _run_elsewhere(trial: Trial) -> Measure:
    """Run the first values in new memory, while the memory that the plan saw holds another layer's."""
    problem = trial.problem
    if problem.case.pointers:  # the page table is made of addresses, so the pages cannot move
        return Measure()
    measure = problem.judge(trial.contract).output(trial.backend.run(problem.batch()).out)
    if not measure.wrong:
        return measure
    verdict = "it is right at the old addresses: it keeps q or the cache, but each layer's lies elsewhere"
    return replace(measure, fault=f"with q and the cache at other addresses, {measure.fault}\n{verdict}")


def _failed(measure: Measure, verdict: str) -> Measure:
    return replace(measure, fault=f"with other queries and another layer's cache, {measure.fault}\n{verdict}")
