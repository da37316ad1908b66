"""The checks by name. To add one, write `check(trial) -> Measure` in a file of its own and list it here."""

from collections.abc import Callable

from checksame.checks import (
    append,
    guards,
    inputs,
    lse,
    output,
    plan_reuse,
    poison,
    relocate,
    rerun,
    stream,
    workspace,
)
from checksame.checks.derived import alone, census, chunks, merge, no_queries, same_shapes, sums, twins
from checksame.checks.flows import FLOW_CHECKS
from checksame.checks.trial import Trial
from checksame.errors import ChecksameError
from checksame.judge.verdict import Measure
from checksame.problem import Case
from checksame.spelling import suggestion

# In the order of running: those that rely on the trial's plan come before any that may replace it.
CHECKS: dict[str, Callable[[Trial], Measure]] = {
    "output": output.check,
    "lse": lse.check,
    "guards": guards.check,
    "inputs": inputs.check,
    "rerun": rerun.check,
    "stream": stream.check,
    "plan-reuse": plan_reuse.check,
    "workspace": workspace.check,
    "same-shapes": same_shapes.check,
    "poison": poison.check,
    "relocate": relocate.check,
    "census": census.check,
    "sums": sums.check,
    "twins": twins.check,
    "alone": alone.check,
    "chunks": chunks.check,
    "merge": merge.check,
    "no-queries": no_queries.check,
    "append": append.check,
    **FLOW_CHECKS,
}
ALWAYS = ("output", "lse", "guards", "inputs")
OPTIONAL = tuple(name for name in CHECKS if name not in (*ALWAYS, *FLOW_CHECKS))
FUZZED = (*OPTIONAL, "serving")  # not "capacity", which goes past what a graph was told to serve


def checks_of(case: Case) -> list[str]:
    """Return the names of the checks that a case gets, in the order of running."""
    for name in case.checks:
        if name not in CHECKS:
            raise ChecksameError(
                f"case {case.name} asks for no such check: {name!r}{suggestion(name, CHECKS)}"
            )
    wanted = [*ALWAYS, *case.checks]
    if case.serving:
        wanted.append("serving")
    return [name for name in CHECKS if name in wanted]
