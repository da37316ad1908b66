"""A request has the same result alone as among its batch mates."""

from checksame.checks.results import Measure
from checksame.checks.trial import NotApplicable, Trial
from checksame.checks.variants import judge_same, run_variant


def check(trial: Trial) -> Measure:
    case = trial.problem.case
    if len(case.requests) == 1:
        raise NotApplicable("the batch has one request")
    asking = [place for place, queries in enumerate(case.qo_lens) if queries]
    place = asking[case.seed % len(asking)]
    alone = run_variant(trial, trial.problem.edited(requests=(case.requests[place],)))
    return judge_same(trial, alone, "batch", f"with request {place} alone", sum(case.qo_lens[:place]))
