"""Check that the kernel fills the buffer that it gets as `out=`, and writes nothing before or after it."""

from checksame.checks.trial import NotApplicable, Trial
from checksame.judge.verdict import Measure
from checksame.problem.describe import count


def check(trial: Trial) -> Measure:
    guards, buffer = trial.output.guards, trial.output.buffer
    if guards is None:
        raise NotApplicable("takes no out=")
    before, after = (~guards.float().isnan()).sum(1).tolist()
    if sides := [f"{count(n, 'element')} {side}" for n, side in ((before, "before"), (after, "after")) if n]:
        return Measure(f"the kernel wrote {' and '.join(sides)} its output buffer")
    if buffer is None:
        return Measure()
    measure = trial.problem.judge(trial.contract).output(buffer)
    return measure.prefixed("the kernel returned another tensor than its out= buffer, in which ")
