"""Attention over two unequal parts of the keys, merged by the backend's own LSEs, equals one pass."""

from dataclasses import replace

import torch
from torch import Tensor

from checksame.attention import Keeps
from checksame.backends import Unsupported
from checksame.checks.trial import NotApplicable, Problem, Trial
from checksame.checks.variants import judge_run, run_variant
from checksame.judge.compare import Comparison
from checksame.judge.lse_conventions import LSE_PER_NAT
from checksame.judge.verdict import Measure
from checksame.problem import Request
from checksame.reference import Precision, merge, rounding_of
from checksame.reference.bounds import lse_floor

_FLUSHED = 2 * 2.0**-126  # fp32 may flush each part's product to zero


def check(trial: Trial) -> Measure:
    case = trial.problem.case
    if trial.output.lse is None:
        raise NotApplicable("returns no LSE")
    if lacking := case.attention.lacking(Keeps.SPLIT_KEYS):
        raise NotApplicable(f"attention with {lacking[0].name} cannot be run in two parts of the keys")
    request = next((r for r in case.requests if 0 < 2 * r.queries <= r.keys), None)
    if request is None:
        raise NotApplicable("no request has twice as many keys as queries")
    whole = trial.problem.edited(requests=(request,))
    cut = request.queries + case.seed * 7919 % (request.keys - 2 * request.queries + 1)
    parts = [_part(whole, 0, cut), _part(whole, cut, request.keys)]
    runs = [run_variant(trial, part) for part in parts]
    results = [run.output for run in runs]
    lses = torch.stack([result.lse.double() for result in results if result.lse is not None])
    nats = 1 / LSE_PER_NAT[trial.contract.lse_base]
    merged, _ = merge(torch.stack([result.out.double() for result in results]), lses * nats)
    what = f"merge of keys 0..{cut - 1} with the rest"
    measure = whole.judge(trial.contract).measure(what, lambda level: _held(merged, parts, level))
    for run in runs if measure.fault else ():  # the finding then names the part that is itself wrong
        if (own := judge_run(run)).wrong:
            return replace(measure, variant=run.problem.case, symptom=own.symptom)
    if measure.wrong or not trial.backend.has("merge_parts"):
        return measure
    try:
        own = _own_merge(runs[-1], torch.stack([result.out for result in results]), lses, nats)
    except Unsupported as refusal:
        return replace(measure, notes=(f"merge_parts: {refusal}",))
    return own.prefixed(f"in the {what}, ") if own.fault else measure


def _own_merge(part: Trial, outs: Tensor, lses: Tensor, nats: float) -> Measure:
    """Judge the backend's `merge_parts` against an exact merge of the parts that it was given.

    That leaves only the rounding of the result and of the weights.
    """
    got = part.backend.merge_parts(part.batch, outs.clone(), lses.float())
    (out, lse), (spread, _) = (merge(x, lses * nats) for x in (outs.double(), outs.double().abs()))
    case, judge = part.problem.case, part.problem.judge(part.contract)

    def of_output(level: Precision) -> Comparison:
        rounding = rounding_of(case, part.problem.tokens, level)
        slip = lse_floor(lse, rounding)[..., None]
        bound = rounding.u * out.abs() + 2 * slip * spread + 2 * rounding.tiny + _FLUSHED
        return Comparison(got.out.double(), out, bound)

    def of_lse(level: Precision) -> Comparison:
        assert got.lse is not None
        slip = lse_floor(lse, rounding_of(case, part.problem.tokens, level))
        return Comparison(got.lse.double() * nats, lse, 2 * slip)

    measures = [judge.measure("output of merge_parts", of_output)]
    if got.lse is not None:
        measures.append(judge.measure("LSE of merge_parts", of_lse))
    return max(measures, key=lambda measure: (measure.wrong, measure.lower_precision))


def _part(whole: Problem, first: int, end: int) -> Problem:
    """Build the call over one part of the keys. Every query sees all of the first part."""
    case, tokens = whole.case, whole.tokens
    queries = case.total_queries
    causal = case.causal and (first > 0 or queries == 1)
    part = replace(case, requests=(Request(queries, end - first),), causal=causal)
    return Problem(part, whole.device, replace(tokens, k=tokens.k[first:end], v=tokens.v[first:end]))


def _held(merged: Tensor, parts: list[Problem], precision: Precision) -> Comparison:
    """Compare the merged result with an exact merge of the parts' references.

    Each part may be off by its bound, and its weight by both LSEs' bounds.
    """
    truths = [part.truth(precision) for part in parts]
    want, lse = merge(torch.stack([t.out for t in truths]), torch.stack([t.lse for t in truths]))
    slip = (truths[0].lse_bound + truths[1].lse_bound).double()
    bound = torch.zeros_like(want)
    for truth in truths:
        least, most = ((truth.lse - lse + way * slip).exp().clamp(max=1)[..., None] for way in (-1, 1))
        bound += most * truth.out_bound + (most - least) * (truth.out - want).abs()
    return Comparison(merged, want, bound)
