"""The same keys on other pages give the same result."""

from dataclasses import replace

from checksame.checks.trial import Trial
from checksame.checks.variants import judge_same, run_variant
from checksame.judge.verdict import Measure
from checksame.problem.case import PageOrder
from checksame.problem.placement import place

_ORDERS: tuple[PageOrder, ...] = ("shuffled", "reversed", "consecutive")


def check(trial: Trial) -> Measure:
    case = trial.problem.case
    # As in a server, the pool keeps its size if any other order differs.
    others = [replace(case, page_order=order) for order in _ORDERS if order != case.page_order]
    pages = trial.batch.host.kv_indices
    other = next((other for other in others if (place(other).kv_indices != pages).any()), None)
    if other is None and case.pointers:  # separate allocations, which each batch makes anew
        other = case
    changes: dict[str, object] = (
        {"page_order": other.page_order} if other else {"first_page": case.first_page + 1}
    )
    moved = trial.problem.rearranged(**changes)
    return judge_same(trial, run_variant(trial, moved), "pages", "on other pages")
