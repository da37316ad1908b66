"""Takes one backend through the checks of one case."""

from dataclasses import replace

from checksame.backends import Unavailable, Unsupported
from checksame.backends.kernel import Backend, KernelError
from checksame.checks.results import Finding, Measure, Result
from checksame.checks.table import CHECKS, checks_of
from checksame.checks.trial import NotApplicable, Problem, Trial

_STRICT = '16-bit scores would explain this; declare precision="low" if they are meant'


def attempt(problem: Problem, backend: Backend, strict: bool) -> tuple[Result, Trial | None]:
    """Stops at the first check that fails. Only the kernel's exceptions are findings; ours propagate."""
    case = problem.case
    try:
        trial = Trial(problem, backend)
    except Unsupported as error:
        return Result(backend.name, "unsupported", str(error) or "declined"), None
    except Unavailable as error:
        return Result(backend.name, "unavailable", str(error)), None
    except KernelError as error:
        return Result(backend.name, "fail", finding=Finding(backend.name, "run", str(error), case)), None

    result = Result(backend.name, "pass")
    for name in checks_of(case):
        try:
            measure = CHECKS[name](trial)
        except (NotApplicable, Unsupported, Unavailable) as error:
            result.skipped[name] = str(error)
            continue
        except KernelError as error:
            measure = Measure(str(error))
        if measure.lower_precision:
            measure = replace(measure, fault=f"{measure.fault}\n{_STRICT}" if strict else None)
        result.measures[name] = measure
        if measure.fault:
            result.finding = Finding(backend.name, name, measure.fault, case)
            break
    if result.finding is None and result.lower_precision:
        result.finding = _hidden_fault(problem, backend)
    if result.finding:
        result.outcome = "fail"
    return result, trial


def _hidden_fault(problem: Problem, backend: Backend) -> Finding | None:
    """The wider bound could also cover a lost key. With scores near 0 their precision excuses nothing."""
    if problem.case.values in ("flat", "census"):
        return None
    for values in ("flat", "census"):
        case = replace(problem.case, values=values, checks=())
        if finding := attempt(Problem(case, problem.device), backend, strict=False)[0].finding:
            return finding
    return None
