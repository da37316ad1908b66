"""Check that a prefill in two chunks, and a decode step, give the rows of the whole prefill.

A query's values depend only on its position, so each of these calls has the same exact rows.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from checksame.basics.tensors import offsets, ragged, to_device
from checksame.checks.bits import changed_bits, rows_at
from checksame.checks.trial import NotApplicable, Trial
from checksame.checks.variants import judge_each
from checksame.judge.verdict import Measure
from checksame.problem import Case, Request


def check(trial: Trial) -> Measure:
    case = trial.problem.case
    prefills = [place for place, r in enumerate(case.requests) if 1 < r.queries <= r.keys]
    if not prefills:
        raise NotApplicable("no request is a prefill")
    promised = "chunks" in trial.contract.same_bits
    # For a comparison of bits the other requests stay, since a kernel need not promise "batch" too.
    places = list(range(len(case.requests))) if promised else prefills
    calls = (
        (how, tuple(cut(case.requests[p]) if p in prefills else case.requests[p] for p in places))
        for how, cut in _cuts(case).items()
    )
    variants = ((how, trial.problem.edited(requests=requests)) for how, requests in calls)
    return judge_each(trial, variants, _changed_bits if promised else None)


def _cuts(case: Case) -> dict[str, Callable[[Request], Request]]:
    def second_length(r: Request) -> int:
        return 1 + case.seed % (r.queries - 1)

    def first_chunk(r: Request) -> Request:
        keys = r.keys - second_length(r)
        return replace(r, queries=r.queries - second_length(r), keys=keys, prefix=min(r.prefix, keys))

    cuts: dict[str, Callable[[Request], Request]] = {
        "as a decode step": lambda r: replace(r, queries=1),
        "as the second chunk of a prefill": lambda r: replace(r, queries=second_length(r)),
    }
    if case.causal:  # else the first rows would miss the later keys
        cuts["as the first chunk of a prefill"] = first_chunk
    return cuts


def _changed_bits(whole: Trial, part: Trial) -> str | None:
    """Compare a cut call's bits with those of the whole prefill's rows at the same positions."""
    case, cut = whole.problem.case, part.problem.case
    if case.values_follow_length and cut.kv_lens != case.kv_lens:
        return None
    request, row = ragged(cut.qo_lens)
    first, first_of_cut = (np.array(each.kv_lens) - np.array(each.qo_lens) for each in (case, cut))
    rows = to_device((offsets(case.qo_lens)[:-1] + first_of_cut - first)[request] + row, part.problem.device)
    exact, exact_of_cut = (run.problem.truth(whole.contract.precision).out for run in (whole, part))
    if not torch.allclose(exact[rows], exact_of_cut, rtol=1e-9, atol=1e-12):
        return None  # a generated mask depends on the lengths, so this is another computation
    return changed_bits(part, part.output, rows_at(whole.output, rows))
