"""Check that each row reads each of its keys exactly once.

With equal weights and a one-hot V the output counts the reads, so rounding cannot hide a wrong count.
"""

from collections.abc import Iterator
from dataclasses import replace

from checksame.checks.trial import Problem, Trial
from checksame.checks.variants import judge_each
from checksame.judge.verdict import Measure
from checksame.problem.values import marked_keys

_MOST_RUNS = 5


def check(trial: Trial) -> Measure:
    return judge_each(trial, sweep(trial.problem))


def sweep(problem: Problem) -> Iterator[tuple[str, Problem]]:
    """Yield the census cases that cover all keys.

    Of very many keys they cover the first, the last, and some stretches that the seed picks.
    """
    case = problem.case
    step, longest = marked_keys(replace(case, values="tally")), max(case.kv_lens)
    starts = list(range(0, max(1, longest), step))
    if len(starts) > _MOST_RUNS:
        starts = [0, -1, *(starts[1 + (case.seed + 7 * n) % (len(starts) - 1)] for n in range(2))]
    for start in starts:
        keys = "the last keys" if start < 0 else f"keys {start}..{max(0, min(longest, start + step) - 1)}"
        yield f"in a census of {keys}", problem.edited(values="tally", focus=start)
