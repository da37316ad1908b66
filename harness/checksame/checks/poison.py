"""Check that poison in the cache slots that no request owns does not affect the output."""

from checksame.checks.trial import Trial
from checksame.checks.variants import judge_same, run_variant
from checksame.judge.verdict import Measure

_NAMES = {"nan": "NaN", "inf": "infinities", "large": "large values", "zeros": "zeros"}


def check(trial: Trial) -> Measure:
    fills = ("nan", "inf") if trial.contract.nan_slots else ("large", "zeros")
    unused = next(fill for fill in fills if fill != trial.problem.case.unused)
    freed = trial.contract.freed_pages and trial.problem.case.attention.frees_pages
    poisoned = run_variant(trial, trial.problem.rearranged(unused=unused, freed_pages=freed))
    where = "the unused slots" + " and the pages left of the window" * freed
    return judge_same(trial, poisoned, "pages", f"with {_NAMES[unused]} in {where}")
