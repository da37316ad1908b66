"""Check that the kernel fills the buffer that it gets as `out=`, and writes nothing before or after it."""

from checksame.checks.trial import NotApplicable, Trial
from checksame.judge.verdict import Measure
from checksame.problem.describe import count


def check(trial: Trial) -> Measure:
    if trial.output.guards is None:
        raise NotApplicable("takes no out=")
    if (fault := stray_writes(trial)) or trial.output.buffer is None:
        return Measure(fault)
    measure = trial.judge.output(trial.output.buffer)
    return measure.prefixed("the kernel returned another tensor than its out= buffer, in which ")


def stray_writes(trial: Trial) -> str | None:
    """Describe what the kernel wrote before and after its `out=` buffer, if anything."""
    if trial.output.guards is None or trial.readings.guards_intact:
        return None
    before, after = (~trial.output.guards.float().isnan()).sum(1).tolist()
    sides = [f"{count(n, 'element')} {side}" for n, side in ((before, "before"), (after, "after")) if n]
    return f"the kernel wrote {' and '.join(sides)} its output buffer"
