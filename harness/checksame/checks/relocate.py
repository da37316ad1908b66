"""The same keys on other pages give the same result."""

from checksame.checks.results import Measure
from checksame.checks.trial import Trial
from checksame.checks.variants import judge_same, run_variant


def check(trial: Trial) -> Measure:
    case = trial.problem.case
    moved = trial.problem.rearranged(
        page_order="reversed" if case.page_order == "shuffled" else "shuffled",
        page_gap=0 if case.page_gap else 1,
        first_page=0 if case.first_page or case.pointers else 1,
    )
    return judge_same(trial, run_variant(trial, moved), "pages", "on other pages")
