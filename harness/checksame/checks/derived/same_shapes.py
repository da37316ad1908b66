"""Check that a call is right after one with the same shapes, but other strides or other scales.

This catches a plan or a launch that is cached under a key which leaves those out.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from checksame.checks.trial import Problem, Trial
from checksame.checks.variants import judge_each
from checksame.judge.verdict import Measure

_PAGE_PADDING = 64  # elements; keeps the pages aligned
_LEAST_SCALE = 1e-6


def check(trial: Trial) -> Measure:
    measure = judge_each(trial, _calls(trial.problem))
    if measure.variant is None:
        return measure
    first = replace(trial.problem.case, checks=(), after=())
    return replace(measure, variant=replace(measure.variant, after=(first,)))


def _calls(problem: Problem) -> Iterator[tuple[str, Problem]]:
    case = problem.case
    strides: dict[str, object] = {"q_layout": "padded" if case.q_layout == "contiguous" else "contiguous"}
    if not case.pointers:
        strides["page_padding"] = 0 if case.page_padding else _PAGE_PADDING
    yield "in a second call with the same shapes but other strides", problem.rearranged(**strides)

    keys = [key for feature in case.attention.features for key in feature.data_keys]
    scales = {"sm_scale": case.scale} | {key: getattr(case, key) for key in keys}
    # Halving is exact, and cannot make a score or an output overflow.
    halved: dict[str, Any] = {
        key: x / 2 for key, x in scales.items() if isinstance(x, float) and x > _LEAST_SCALE
    }
    if halved:
        other = Problem(replace(case, checks=(), **halved), problem.device, problem.tokens)
        yield f"in a second call with the same shapes but half the {' and '.join(halved)}", other
