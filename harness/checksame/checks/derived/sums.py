"""Check that accumulation over many keys keeps its precision.

Nearly uniform weights and a V with a non-zero mean make the sum's rounding errors visible.
"""

from dataclasses import replace
from typing import Any

from checksame.attention import Keeps
from checksame.checks.trial import NotApplicable, Trial
from checksame.checks.variants import judge_each
from checksame.judge.verdict import Measure
from checksame.problem import Request

FLAT_SCALE = 2.0**-7  # scores of normal q and K then stay well below 1
_ROWS = 4
_LONG = 2048  # keys
_FULL_GRID = 160  # requests times KV heads: more than a GPU has multiprocessors


def check(trial: Trial) -> Measure:
    """Run the longest request unsplit and without a window: as a decode step, and with a few rows.

    Many kernels ignore `splits`, and split the keys whenever the batch leaves the GPU idle. So there, a long
    request runs among enough tiny ones to fill it.
    """
    problem = trial.problem
    longest = max((r for r in problem.case.requests if r.queries), key=lambda r: r.keys)
    if not longest.keys:
        raise NotApplicable("no query has a key")
    whole: dict[str, Any] = {"splits": 1, "freed_pages": False}
    for feature in problem.case.attention.lacking(Keeps.LONG_SUMS):
        whole |= feature.off()
    even = {"values": "offset", "sm_scale": FLAT_SCALE}
    counts = sorted({1, min(_ROWS, longest.queries)})
    if trial.contract.equal_queries:  # such a kernel may compile anew for another count
        counts = [longest.queries]
    others = (
        _FULL_GRID // problem.case.kv_heads if problem.device.type == "cuda" and longest.keys > _LONG else 0
    )
    first = max(longest.id, longest.prefix_id) + 1
    mates = range(first, first + others)
    calls = ((replace(longest, queries=rows), *(Request(rows, rows, n) for n in mates)) for rows in counts)
    how = f"in one long sum over {longest.keys} keys"
    return judge_each(trial, ((how, problem.edited(requests=call, **whole, **even)) for call in calls))
