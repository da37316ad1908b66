"""The kernel writes nothing before or after the buffer that it is given for its output."""

from checksame.checks.trial import NotApplicable, Trial
from checksame.judge.verdict import Measure
from checksame.problem.describe import count


def check(trial: Trial) -> Measure:
    if trial.output.guards is None:
        raise NotApplicable("takes no out=")
    before, after = (~trial.output.guards.float().isnan()).sum(1).tolist()
    sides = [f"{count(n, 'element')} {side}" for n, side in ((before, "before"), (after, "after")) if n]
    return Measure(f"the kernel wrote {' and '.join(sides)} its output buffer" if sides else None)
