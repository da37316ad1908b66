"""In a batch of identical requests on different pages, each has the same result."""

from dataclasses import replace

from checksame.checks.bits import changed_bits, rows_of
from checksame.checks.trial import Trial
from checksame.checks.variants import judge_again, require_any_batch, run_variant
from checksame.judge.verdict import Measure
from checksame.problem import Case


def are_twins(case: Case) -> bool:
    return len(case.requests) > 1 and len(set(case.requests)) == 1


def check(trial: Trial) -> Measure:
    twins, measure, case = trial, Measure(), trial.problem.case
    require_any_batch(case)
    if not are_twins(case):
        asking = [place for place, queries in enumerate(case.qo_lens) if queries]
        place = asking[case.seed % len(asking)]
        twins = run_variant(trial, trial.problem.edited(requests=(case.requests[place],) * 2))
        measure = judge_again(trial, twins, "in a batch of twins")
    if measure.wrong:
        return measure
    rows = twins.problem.case.requests[0].queries
    if twins is not trial and "batch" in trial.contract.same_bits:
        own = rows_of(trial.output, sum(case.qo_lens[:place]), rows)
        if change := changed_bits(twins, rows_of(twins.output, 0, rows), own):
            return Measure(f"with request {place} beside its twin, {change}")
    promised = "twins" in trial.contract.same_bits
    for twin in range(1, len(twins.problem.case.requests)):
        first, other = rows_of(twins.output, 0, rows), rows_of(twins.output, twin * rows, rows)
        if change := changed_bits(twins, first, other):
            if promised:
                return Measure(f"from the first twin to twin {twin}, {change}")
            return replace(measure, notes=("the bits differ, which its contract allows",))
    return (
        measure if promised else replace(measure, notes=("the same bits, though it does not promise them",))
    )
