"""For checks that run the backend again, on the trial's call or on one derived from it."""

from collections.abc import Iterable
from dataclasses import replace

from checksame.checks import guards, lse, output
from checksame.checks.bits import changed_bits, rows_of
from checksame.checks.results import Measure
from checksame.checks.trial import NotApplicable, Problem, Trial


def run_variant(trial: Trial, problem: Problem) -> Trial:
    if refusal := trial.contract.refusal(problem.case):
        raise NotApplicable(refusal)
    trial.variant, trial.symptom = problem.case, "run"
    return Trial(problem, trial.backend, watch_inputs=False)


def judge_again(trial: Trial, other: Trial, how: str) -> Measure:
    """Holds another run to its bounds. `how` opens the message: "on other pages"."""
    judges = {"output": output.check}
    if other.output.guards is not None:
        judges["guards"] = guards.check
    if other.output.lse is not None:
        judges["lse"] = lse.check
    measures = []
    for name, judge in judges.items():
        measure = judge(other)
        if measure.fault:
            measure = replace(measure, fault=f"{how}, {measure.fault}")
            if not measure.lower_precision:
                trial.symptom = name
                return measure
        measures.append(measure)
    trial.variant, trial.symptom = None, ""
    return next((measure for measure in measures if measure.lower_precision), measures[0])


def judge_each(trial: Trial, variants: Iterable[tuple[str, Problem]]) -> Measure:
    """The first fault among the variants that the backend serves, else the largest share."""
    measures = []
    for how, problem in variants:
        if not trial.contract.refusal(problem.case):
            measures.append(judge_again(trial, run_variant(trial, problem), how))
            if measures[-1].wrong:
                return measures[-1]
    if not measures:
        raise NotApplicable("serves none of the calls that it derives")
    return max(measures, key=lambda measure: (measure.lower_precision, measure.share or 0))


def judge_same(trial: Trial, other: Trial, promise: str, how: str, first_row: int = 0) -> Measure:
    """Within the bounds; and where it is promised, the bits of the trial's rows from `first_row` on."""
    measure = judge_again(trial, other, how)
    if promise not in trial.contract.same_bits or measure.wrong:
        return measure
    change = changed_bits(other, other.output, rows_of(trial.output, first_row, len(other.output.out)))
    return Measure(f"{how}, {change}") if change else measure
