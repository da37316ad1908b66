"""Check that accumulation over many keys keeps its precision.

Nearly uniform weights and a V with a non-zero mean make the sum's rounding errors visible.
"""

from dataclasses import replace
from typing import Any

from checksame.attention import Keeps
from checksame.checks.trial import NotApplicable, Trial
from checksame.checks.variants import judge_each
from checksame.judge.verdict import Measure

FLAT_SCALE = 2.0**-7  # scores of normal q and K then stay well below 1
_ROWS = 4


def check(trial: Trial) -> Measure:
    """Run the longest request alone, unsplit and without a window: as a decode step, and with a few rows."""
    problem = trial.problem
    longest = max((r for r in problem.case.requests if r.queries), key=lambda r: r.keys)
    if not longest.keys:
        raise NotApplicable("no query has a key")
    whole: dict[str, Any] = {"splits": 1, "freed_pages": False}
    for feature in problem.case.attention.lacking(Keeps.LONG_SUMS):
        whole |= feature.off()
    even = {"values": "offset", "sm_scale": FLAT_SCALE}
    calls = ((replace(longest, queries=rows),) for rows in sorted({1, min(_ROWS, longest.queries)}))
    how = f"in one long sum over {longest.keys} keys"
    return judge_each(trial, ((how, problem.edited(requests=call, **whole, **even)) for call in calls))
