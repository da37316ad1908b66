"""A diff as a page. The tensors go into it as data, and a script draws the maps and the details."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from checksame.dumps import names
from checksame.dumps.compare import describe
from checksame.dumps.compare.error_map import error_map
from checksame.dumps.compare.layer_map import MARKS, mark_of, shown_as_missing
from checksame.dumps.compare.results import Comparison, DiffResult
from checksame.dumps.compare.run import examine
from checksame.dumps.read.formats import DAMAGE
from checksame.report.html import write_page
from checksame.report.text import printable

_EXAMINED_ELEMENTS = (
    1 << 25
)  # beyond those that the report has examined, those most worth it get full figures
_EXAMINED = 300


def write_diff_page(path: Path, report: DiffResult) -> None:
    first = report.first_divergence.comparison if report.first_divergence else None
    items = _with_figures(report)
    tensors = [_tensor(item) for item in items]
    for lost in shown_as_missing(report):
        tensors.append(_row(lost.key, "-", None, None, [f"only in {lost.only_in.upper()}: {lost.file}"]))
    for problem in report.problems:
        if problem.key:
            tensors.append(_row(problem.key, "!", None, None, [f"{problem.file}: {problem.cause}"]))
    data = {
        "tensors": tensors,
        "first": next((at for at, item in enumerate(report.comparisons) if item is first), None),
        "marks": MARKS,
        "map": _map(first, report) if first else None,
    }
    headline = describe.headline(report).partition(" ")[2]
    opening, rest = describe.opening_and_rest(report)
    write_page(path, "diff.html", report.verdict, headline, opening=opening, rest=rest, data=data)


def _with_figures(report: DiffResult) -> list[Comparison]:
    items, budget = list(report.comparisons), _EXAMINED_ELEMENTS
    wanting = [at for at, item in enumerate(items) if item.status != "identical" and not item.details]
    wanting.sort(key=lambda at: 0 if items[at].status == "diverged" else 1 / (items[at].error or 1e-300))
    for at in wanting[:_EXAMINED]:
        if items[at].elements <= budget:
            budget -= items[at].elements
            items[at] = replace(items[at], details=examine(items[at], report.options))
    return items


def _tensor(item: Comparison) -> list[Any]:
    lines = [line.text.strip() for line in describe.tensor_lines(item)]
    for side, found in zip("AB", item.recomputed or (), strict=False):
        lines += [f"recomputed, {side} is {found}"] if found else []
    if any(item.nans):
        lines.append("NaN: {:,} in A, {:,} in B".format(*item.nans))
    lines += [*item.remarks, "file: " + " and ".join(dict.fromkeys((item.pair.a.file, item.pair.b.file)))]
    limit = item.limit_broken or (item.allowance.limit if item.allowance else None)
    return _row(item.key, mark_of(item), item.error, limit, lines)


def _row(key: Any, mark: str, error: float | None, limit: float | None, lines: list[str]) -> list[Any]:
    """Return one tensor's fields for the page, in the order in which diff.js reads them."""
    name = printable(str(key._replace(step=None, layer=None)))
    figures = [_short(error), _short(limit), list(map(printable, lines))]
    return [key.step, key.layer, name, mark, *figures, names.stack_of(key)]


def _short(value: float | None) -> float | None:
    return float(f"{value:.3g}") if value is not None and math.isfinite(value) else None


def _map(item: Comparison, report: DiffResult) -> dict[str, Any] | None:
    try:
        found = error_map(item, report.options)
    except DAMAGE:
        return None
    if found is None:
        return None
    return {**vars(found), "errors": [list(map(_short, row)) for row in found.errors.tolist()]}
