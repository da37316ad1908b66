"""A request has the same result alone as among its batch mates."""

from checksame.checks.trial import NotApplicable, Trial
from checksame.checks.variants import judge_same, require_any_batch, run_variant
from checksame.judge.verdict import Measure


def check(trial: Trial) -> Measure:
    case = trial.problem.case
    if len(case.requests) == 1:
        raise NotApplicable("the batch has one request")
    require_any_batch(case)
    asking = [place for place, queries in enumerate(case.qo_lens) if queries]
    longest = max(asking, key=lambda place: case.kv_lens[place])  # its splits depend most on its company
    measures = []
    for place in dict.fromkeys((longest, asking[case.seed % len(asking)])):
        alone = run_variant(trial, trial.problem.edited(requests=(case.requests[place],)))
        how, first_row = f"with request {place} alone", sum(case.qo_lens[:place])
        measures.append(measure := judge_same(trial, alone, "batch", how, first_row))
        if measure.wrong:
            break
    return max(measures, key=lambda measure: measure.severity)
