"""Takes one backend through the checks of one case."""

import math
from collections.abc import Iterator
from dataclasses import replace

from checksame.backends import Unavailable, Unsupported
from checksame.backends.failures import CaseTooLarge
from checksame.backends.kernel import Backend, KernelError
from checksame.checks import steps
from checksame.checks.append import check_writer
from checksame.checks.derived.census import sweep
from checksame.checks.derived.sums import FLAT_SCALE
from checksame.checks.derived.twins import are_twins
from checksame.checks.results import Finding, Result
from checksame.checks.table import ALWAYS, CHECKS, checks_of
from checksame.checks.trial import CheckFailed, NotApplicable, Problem, Trial
from checksame.judge.verdict import Measure
from checksame.problem import Case

_DECLARE_LOW = '16-bit scores or products would explain this; declare precision="low" if they are meant'
_SMALL_EXCESS = 1.5  # times the bound: up to this, a failure counts only if fresh values fail too
_FRESH_SEEDS = 4
_NO_ROW = "no row sees a key, and it declares no result for such rows"


def attempt(problem: Problem, backend: Backend, strict: bool) -> tuple[Result, Trial | None]:
    """Run the case's checks up to the first that fails, and run more cases where the result is in doubt.

    Only the kernel's exceptions become findings; the harness's own propagate.
    """
    result, trial = _run_checks(problem, backend, strict)
    if result.finding and _is_small_excess(result) and not _fails_on_fresh_values(problem, backend, strict):
        result.measures[result.finding.check] = replace(result.measures[result.finding.check], fault=None)
        result.finding, result.unconfirmed = None, True
    in_fp8 = trial is not None and backend.contract.precision_for(problem.case) == "fp8"
    if not result.finding and (
        in_fp8 or result.lower_precision or result.unconfirmed or _is_unchecked(result, trial)
    ):
        result.finding = _fault_with_equal_scores(problem, backend)
    if result.finding:
        result.outcome = "fail"
    elif trial and not problem.case.steps and _compared_nothing(result, trial):
        return Result(backend.name, "unsupported", _NO_ROW, why="outside"), None
    return result, trial


def _run_checks(problem: Problem, backend: Backend, strict: bool) -> tuple[Result, Trial | None]:
    case, result = problem.case, Result(backend.name, "pass")
    try:
        if not backend.has("run"):
            return _run_writer(problem, backend, result), None
        if case.steps:
            return result, _run_steps(case, backend, strict, result)
        trial = Trial(problem, backend)
        _apply(checks_of(case), trial, strict, result)
    except Unsupported as error:
        reason, large = str(error) or "declined", isinstance(error, CaseTooLarge)
        return Result(backend.name, "unsupported", reason, why="too_large" if large else "declined"), None
    except Unavailable as error:
        return Result(backend.name, "unavailable", str(error) or "it raised Unavailable"), None
    except KernelError as error:
        return Result(backend.name, "fail", finding=Finding(backend.name, "run", str(error), case)), None
    return result, trial


def _run_writer(problem: Problem, backend: Backend, result: Result) -> Result:
    """Check a cache writer that has no attention kernel. Of a server's steps, it gets the last."""
    problem = problem.rearranged(steps=()) if problem.case.steps else problem
    try:
        result.measures["append"] = measure = check_writer(problem, backend)
    except NotApplicable as error:
        return Result(backend.name, "unsupported", str(error), why="outside")
    if measure.fault:
        result.finding = Finding(backend.name, "append", measure.fault, problem.case)
    return result


def _apply(names: list[str], trial: Trial, strict: bool, result: Result) -> None:
    """Run these checks on a trial, and record their measures and the first finding in `result`."""
    for name in names:
        try:
            measure = CHECKS[name](trial)
        except (NotApplicable, Unsupported) as error:
            result.skipped[name] = str(error)
            continue
        except KernelError as error:
            measure = Measure(str(error))
        except CheckFailed as failure:
            measure = failure.measure
        measure = _strictly(measure) if strict else _leniently(measure)
        earlier = result.measures.get(name, measure)  # of a server's earlier step
        result.measures[name] = max(measure, earlier, key=lambda each: each.severity)
        if measure.fault:
            found = Finding(result.backend, name, measure.fault, trial.problem.case)
            result.finding = replace(found, variant=measure.variant, symptom=measure.symptom)
            return


def _strictly(measure: Measure) -> Measure:
    """Apply `--strict` to a measure: lower precision and tolerated deviations become faults."""
    if measure.lower_precision:
        return replace(measure, fault=f"{measure.fault}\n{_DECLARE_LOW}")
    if measure.tolerated and not measure.fault:
        return replace(measure, fault=f"{measure.tolerated}; a strict run fails that", symptom="protocol")
    return _leniently(measure)


def _leniently(measure: Measure) -> Measure:
    """Apply the non-strict rules to a measure: lower precision passes, and a tolerated deviation is noted."""
    if measure.lower_precision:
        measure = replace(measure, fault=None)
    if measure.tolerated and measure.fault:
        return replace(measure, fault=f"{measure.fault}\n{measure.tolerated}")
    if measure.tolerated:
        return replace(measure, notes=(*measure.notes, f"{measure.tolerated}; --strict fails that"))
    return measure


def _run_steps(case: Case, backend: Backend, strict: bool, result: Result) -> Trial | None:
    """Check each step of a server, and return the last one's trial.

    The case's own checks apply only to the last step, and not if that is the replay of a graph.
    """
    trials, trial = steps.trials(case, backend, result.skipped), None
    for number, (step, call) in enumerate(zip(case.steps, case.calls, strict=True), start=1):
        try:
            trial = next(trials)
        except KernelError as error:
            check = "append" if isinstance(error, steps.WrongCache) else "run"
            result.finding, trial = Finding(backend.name, check, str(error), call), None
        else:
            names = [*ALWAYS, "twins"] if are_twins(call) else [*ALWAYS]
            if step.graph and "graph" not in result.skipped:  # a graph has its own plan and buffers
                names.remove("guards")
            elif number == len(case.steps):
                names += [name for name in checks_of(case) if name not in names]
            _apply(names, trial, strict, result)
        replayed = step.graph and "graph" not in result.skipped
        if replayed:
            result.measures.setdefault("graph", Measure())
        if found := result.finding:
            message = f"in step {number}{', a replay' if replayed else ''}, {found.message}"
            upto = case.edit(steps=case.steps[:number])
            result.finding = replace(found, message=message, case=upto, variant=found.subject)
            return trial if number == len(case.steps) else None
    return trial


def _is_small_excess(result: Result) -> bool:
    measure = result.measures.get(result.finding.check) if result.finding else None
    return bool(measure and not measure.lower_precision and 1 < (measure.share or math.inf) <= _SMALL_EXCESS)


def _compared_nothing(result: Result, trial: Trial) -> bool:
    """Return whether any result at all would have passed, since no row has one that the contract defines."""
    contract = trial.contract
    if contract.empty_out is not None or ("lse" in result.measures and contract.empty_lse is not None):
        return False
    return trial.problem.truth(contract.precision).sees_no_key


def _is_unchecked(result: Result, trial: Trial | None) -> bool:
    """Return whether the output passed only because its bound is as wide as the output itself."""
    if trial is None or not trial.readings.wide_bound:
        return False
    return bool(trial.judge.unchecked(trial.output.out, result.measures["output"]))


def _fails_on_fresh_values(problem: Problem, backend: Backend, strict: bool) -> bool:
    seeds = ((problem.case.seed + 1000 * n) % 2**63 for n in range(1, _FRESH_SEEDS + 1))
    fresh = (Problem(replace(problem.case, seed=seed), problem.device) for seed in seeds)
    return any(_run_checks(other, backend, strict)[0].finding for other in fresh)


def _fault_with_equal_scores(problem: Problem, backend: Backend) -> Finding | None:
    """Rerun with equal or nearly equal scores, which have no rounding error to speak of.

    The bound for lower precision is wide enough to hide a dropped key or a drifting sum.
    """
    for other in _with_equal_scores(problem):
        if backend.contract.refusal(other.case):
            continue
        if finding := _run_checks(other, backend, strict=False)[0].finding:
            return finding
    return None


def _with_equal_scores(problem: Problem) -> Iterator[Problem]:
    case = problem.case
    if case.values == "shifted":
        yield problem.edited(values="level", focus=0)
    elif case.values == "offset":
        if case.scale > FLAT_SCALE:
            yield problem.edited(sm_scale=FLAT_SCALE)
    elif case.values not in ("normal", "flat"):
        yield problem.edited(values="flat")
    if case.values != "tally" and not case.steps:
        yield from (other for _, other in sweep(problem))
