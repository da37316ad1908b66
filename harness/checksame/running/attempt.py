"""Takes one backend through the checks of one case."""

import math
from collections.abc import Iterator
from dataclasses import replace

from checksame.backends import Unavailable, Unsupported
from checksame.backends.kernel import Backend, KernelError
from checksame.checks import steps
from checksame.checks.derived.census import sweep
from checksame.checks.derived.sums import FLAT_SCALE
from checksame.checks.derived.twins import are_twins
from checksame.checks.results import Finding, Result
from checksame.checks.table import ALWAYS, CHECKS, checks_of
from checksame.checks.trial import CheckFailed, NotApplicable, Problem, Trial
from checksame.judge.verdict import Measure
from checksame.problem import Case

_STRICT = '16-bit scores or products would explain this; declare precision="low" if they are meant'
_ROUNDING_SIZED = 1.5  # times the bound: so small an excess counts only if fresh values show one too
_FRESH_SEEDS = 4


def attempt(problem: Problem, backend: Backend, strict: bool) -> tuple[Result, Trial | None]:
    """Stops at the first check that fails. Only the kernel's exceptions are findings; ours propagate."""
    result, trial = _attempt(problem, backend, strict)
    if result.finding and _is_rounding_sized(result) and not _recurs(problem, backend, strict):
        result.measures[result.finding.check] = replace(result.measures[result.finding.check], fault=None)
        result.finding, result.unconfirmed = None, True
    if result.finding is None and (result.lower_precision or result.unconfirmed):
        result.finding = _hidden_fault(problem, backend)
    if result.finding:
        result.outcome = "fail"
    return result, trial


def _attempt(problem: Problem, backend: Backend, strict: bool) -> tuple[Result, Trial | None]:
    case, result = problem.case, Result(backend.name, "pass")
    try:
        if case.steps:
            return result, _serve(case, backend, strict, result)
        trial = Trial(problem, backend)
    except Unsupported as error:
        return Result(backend.name, "unsupported", str(error) or "declined"), None
    except Unavailable as error:
        return Result(backend.name, "unavailable", str(error)), None
    except KernelError as error:
        return Result(backend.name, "fail", finding=Finding(backend.name, "run", str(error), case)), None
    _apply(checks_of(case), trial, strict, result)
    return result, trial


def _apply(names: list[str], trial: Trial, strict: bool, result: Result) -> None:
    for name in names:
        try:
            measure = CHECKS[name](trial)
        except (NotApplicable, Unsupported, Unavailable) as error:
            result.skipped[name] = str(error)
            continue
        except KernelError as error:
            measure = Measure(str(error))
        except CheckFailed as failure:
            measure = failure.measure
        if measure.lower_precision:
            measure = replace(measure, fault=f"{measure.fault}\n{_STRICT}" if strict else None)
        earlier = result.measures.get(name, measure)  # of a server's earlier step
        result.measures[name] = max(measure, earlier, key=lambda each: each.severity)
        if measure.fault:
            found = Finding(result.backend, name, measure.fault, trial.problem.case)
            result.finding = replace(found, variant=measure.variant, symptom=measure.symptom)
            return


def _serve(case: Case, backend: Backend, strict: bool, result: Result) -> Trial | None:
    """The case's own checks apply to the last step, unless it is a replay. Gives that step's trial."""
    trials, trial = steps.trials(case, backend, result.skipped), None
    for number, (step, call) in enumerate(zip(case.steps, case.calls, strict=True), start=1):
        try:
            trial = next(trials)
        except KernelError as error:
            check = "append" if isinstance(error, steps.WrongCache) else "run"
            result.finding, trial = Finding(backend.name, check, str(error), call), None
        else:
            names = [*ALWAYS, *["twins"] * are_twins(call)]
            if step.graph and "graph" not in result.skipped:  # a graph has its own plan and buffers
                names.remove("guards")
            elif number == len(case.steps):
                names += [name for name in checks_of(case) if name not in names]
            _apply(names, trial, strict, result)
        replayed = step.graph and "graph" not in result.skipped
        if replayed:
            result.measures.setdefault("graph", Measure())
        if found := result.finding:
            message = f"in step {number}{', a replay' * replayed}, {found.message}"
            upto = case.edit(steps=case.steps[:number])
            result.finding = replace(found, message=message, case=upto, variant=found.subject)
            return trial if number == len(case.steps) else None
    return trial


def _is_rounding_sized(result: Result) -> bool:
    measure = result.measures.get(result.finding.check) if result.finding else None
    return bool(measure and not measure.lower_precision and (measure.share or math.inf) <= _ROUNDING_SIZED)


def _recurs(problem: Problem, backend: Backend, strict: bool) -> bool:
    seeds = ((problem.case.seed + 1000 * n) % 2**63 for n in range(1, _FRESH_SEEDS + 1))
    fresh = (Problem(replace(problem.case, seed=seed), problem.device) for seed in seeds)
    return any(_attempt(other, backend, strict)[0].finding for other in fresh)


def _hidden_fault(problem: Problem, backend: Backend) -> Finding | None:
    """What excused this result could also cover a lost key or a drifting sum. Flat scores excuse nothing."""
    for other in _unforgiving(problem):
        if backend.contract.refusal(other.case):
            continue
        if finding := _attempt(other, backend, strict=False)[0].finding:
            return finding
    return None


def _unforgiving(problem: Problem) -> Iterator[Problem]:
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
