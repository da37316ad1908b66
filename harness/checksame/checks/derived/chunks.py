"""Prefill in two chunks, and a decode step, give the rows of one pass.

A query's values follow from its position, so each of these calls has the truth of the pass's own rows.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from checksame.checks.trial import NotApplicable, Problem, Trial
from checksame.checks.variants import judge_each
from checksame.judge.verdict import Measure
from checksame.problem import Request


def check(trial: Trial) -> Measure:
    if not any(1 < r.queries <= r.keys for r in trial.problem.case.requests):
        raise NotApplicable("no request is a prefill")
    return judge_each(trial, _calls(trial.problem))


def _calls(problem: Problem) -> Iterator[tuple[str, Problem]]:
    case = problem.case
    prefills = [r for r in case.requests if 1 < r.queries <= r.keys]

    def later(r: Request) -> int:
        return 1 + case.seed % (r.queries - 1)

    def first_chunk(r: Request) -> Request:
        keys = r.keys - later(r)
        return replace(r, queries=r.queries - later(r), keys=keys, prefix=min(r.prefix, keys))

    cuts: dict[str, Callable[[Request], Request]] = {
        "as a decode step": lambda r: replace(r, queries=1),
        "as the second chunk of a prefill": lambda r: replace(r, queries=later(r)),
    }
    if case.causal:  # else the first rows would miss the later keys
        cuts["as the first chunk of a prefill"] = first_chunk
    for how, cut in cuts.items():
        yield how, problem.edited(requests=tuple(map(cut, prefills)))
