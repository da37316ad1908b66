"""Helpers for checks that run the backend again, on the trial's call or on a call derived from it."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from checksame.attention import Keeps
from checksame.backends.kernel import KernelError
from checksame.checks import guards, lse, output
from checksame.checks.bits import changed_bits, rows_of
from checksame.checks.trial import CheckFailed, NotApplicable, Problem, Trial
from checksame.judge.verdict import Measure
from checksame.problem import Case


def require_any_batch(case: Case) -> None:
    """Raise NotApplicable if a request's exact result depends on its place in the batch."""
    if lacking := case.attention.lacking(Keeps.ANY_BATCH):
        raise NotApplicable(f"its {lacking[0].name} may depend on a request's place in the batch")


def run_variant(trial: Trial, problem: Problem) -> Trial:
    """Plan and run a derived call. If the kernel raises, the check fails and names that call."""
    if refusal := trial.contract.refusal(problem.case):
        raise NotApplicable(refusal)
    try:
        return Trial(problem, trial.backend, watch_inputs=False)
    except KernelError as error:
        raise CheckFailed(Measure(str(error), variant=problem.case, symptom="run")) from error


def judge_run(run: Trial) -> Measure:
    """Check a run's output, guards and LSE. Return the first fault, else the output's measure."""
    checks = {"output": output.check}
    if run.output.guards is not None:
        checks["guards"] = guards.check
    if run.output.lse is not None:
        checks["lse"] = lse.check
    measures = []
    for name, check in checks.items():
        measures.append(measure := check(run))
        if measure.wrong:
            return replace(measure, symptom=name)
    return next((measure for measure in measures if measure.lower_precision), measures[0])


def judge_again(trial: Trial, other: Trial, how: str) -> Measure:
    """Judge a further run made for `trial`. `how` opens the message, as in "on other pages"."""
    measure = judge_run(other).prefixed(f"{how}, ")
    derived = other.problem is not trial.problem
    return replace(measure, variant=other.problem.case) if measure.wrong and derived else measure


def judge_each(
    trial: Trial,
    variants: Iterable[tuple[str, Problem]],
    compare: Callable[[Trial, Trial], str | None] | None = None,
) -> Measure:
    """Run and judge each variant that the backend serves. Return the first fault, else the worst measure.

    `compare(trial, run)` may find a fault in a run that is within its bounds.
    """
    measures = []
    for how, problem in variants:
        if not trial.contract.refusal(problem.case):
            measures.append(judge_again(trial, run := run_variant(trial, problem), how))
            if compare and not measures[-1].wrong and (fault := compare(trial, run)):
                return Measure(f"{how}, {fault}")
            if measures[-1].wrong:
                break
    if not measures:
        raise NotApplicable("serves none of the calls that it derives")
    return max(measures, key=lambda measure: measure.severity)


def judge_same(trial: Trial, other: Trial, promise: str, how: str, first_row: int = 0) -> Measure:
    """Judge a further run. If `same_bits` has `promise`, it must equal the trial's from `first_row` on."""
    measure = judge_again(trial, other, how)
    if promise not in trial.contract.same_bits or measure.wrong:
        return measure
    change = changed_bits(other, other.output, rows_of(trial.output, first_row, len(other.output.out)))
    return Measure(f"{how}, {change}") if change else measure
