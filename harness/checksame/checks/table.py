"""The checks by name. To add one, write `check(trial) -> Measure` in a file of its own and list it here."""

from collections.abc import Callable

from checksame.checks import append, lse, output, plan_reuse
from checksame.checks.results import Measure
from checksame.checks.trial import Trial
from checksame.errors import ChecksameError
from checksame.problem import Case
from checksame.problem.spelling import suggestion

# In the order of running: those that rely on the trial's plan come before any that may replace it.
CHECKS: dict[str, Callable[[Trial], Measure]] = {
    "output": output.check,
    "lse": lse.check,
    "plan-reuse": plan_reuse.check,
    "append": append.check,
}
ALWAYS = ("output", "lse")
OPTIONAL = tuple(name for name in CHECKS if name not in ALWAYS)


def checks_of(case: Case) -> list[str]:
    for name in case.checks:
        if name not in CHECKS:
            raise ChecksameError(
                f"case {case.name} asks for no such check: {name!r}{suggestion(name, CHECKS)}"
            )
    return [name for name in CHECKS if name in ALWAYS or name in case.checks]
