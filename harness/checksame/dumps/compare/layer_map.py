"""The layer-by-step map, and the drift through the layers, as text."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from checksame.dumps import names
from checksame.dumps.compare.results import Comparison, DiffResult
from checksame.dumps.lines import percent
from checksame.dumps.pair.pairing import Missing

MARKS = {
    "=": "identical",
    ".": "rounding",
    "~": "drifted",
    "?": "suspect",
    "-": "one side only",
    "!": "unreadable",
}
MARKS |= {"X": "diverged", "N": "new NaN or infinity"}
_SEVERITY = " " + "".join(MARKS)
_BY_STATUS = {"identical": "=", "rounding": ".", "drifted": "~", "diverged": "X"}
_COLUMNS, _LINES, _DRIFT_POINTS = 100, 12, 8
Cells = dict[int | None, dict[int | None, str]]  # by step, then layer


def mark_of(item: Comparison) -> str:
    return "N" if item.reason == "non-finite" else "?" if item.suspect else _BY_STATUS[item.status]


def shown_as_missing(report: DiffResult) -> list[Missing]:
    """Return the tensors that only one side has and that the layer map marks as missing.

    With `allow_missing`, only those of layers in which nothing was compared are marked.
    """
    if not report.options.allow_missing:
        return report.missing
    compared = {item.key[:2] for item in report.comparisons}
    steps = {step for step, _ in compared}
    return [lost for lost in report.missing if lost.key.step in steps and lost.key[:2] not in compared]


def cells_of(report: DiffResult) -> dict[str, Cells]:
    """Return the worst mark of each layer in each step. An encoder's layers come apart, and first."""
    marks = [(item.key, mark_of(item)) for item in report.comparisons]
    marks += [(lost.key, "-") for lost in shown_as_missing(report)]
    marks += [(problem.key, "!") for problem in report.problems if problem.key]
    stacks: dict[str, Cells] = defaultdict(lambda: defaultdict(dict))
    for key, mark in marks:
        row = stacks[names.stack_of(key)][key.step]
        row[key.layer] = max(row.get(key.layer, " "), mark, key=_SEVERITY.index)
    return dict(sorted(stacks.items(), reverse=True))


def map_lines(report: DiffResult) -> Iterator[str]:
    stacks = cells_of(report) if report.comparisons else {}
    lines = [line for stack, cells in stacks.items() for line in _map_of(stack or "layer", cells)]
    if lines:
        used = {mark for cells in stacks.values() for row in cells.values() for mark in row.values()}
        legend = "   ".join(f"{mark} {meaning}" for mark, meaning in MARKS.items() if mark in used)
        width = max(len(label) for label, _ in lines) + 2
        yield from (f"{label:<{width}}{marks}".rstrip() for label, marks in (*lines, ("", legend)))


def _map_of(title: str, cells: Cells) -> list[tuple[str, str]]:
    """Return the label and the marks of each line."""
    layers = sorted({layer for row in cells.values() for layer in row if layer is not None})
    if len(cells) < 2 and len(layers) < 2:
        return []
    span = -(-len(layers) // _COLUMNS) or 1
    columns = [layers[at : at + span] for at in range(0, len(layers), span)]
    rows = []
    for step in sorted(cells, key=lambda step: (step is None, step)):
        marks = (
            max((cells[step].get(layer, " ") for layer in column), key=_SEVERITY.index) for column in columns
        )
        rows.append((step, "".join(marks) + f"  {cells[step].get(None, '')}"))
    ruler = "".join(f"{column[0]:<5}" for column in columns[::5]).rstrip()[: len(columns) + 1]
    other = "other" if any(None in row for row in cells.values()) else ""
    return [(title if layers else "", f"{ruler:<{len(columns) + 2}}{other}"), *_folded(rows)]


def _folded(rows: list[tuple[int | None, str]]) -> list[tuple[str, str]]:
    """Merge consecutive steps into one line of the map, which shows each layer's worst mark.

    The first step that fails keeps a line of its own.
    """
    stepped = [row for row in rows if row[0] is not None]
    first = next((at for at, (_, marks) in enumerate(stepped) if "X" in marks or "N" in marks), 0)
    span = -(-len(stepped) // _LINES) or 1
    cuts = sorted({*range(0, len(stepped), span), first, first + 1, len(stepped)})
    lines = []
    for run in filter(None, (stepped[start:stop] for start, stop in pairwise(cuts))):
        width = max(len(marks) for _, marks in run)
        columns = zip(*(marks.ljust(width) for _, marks in run), strict=True)
        label = f"steps {run[0][0]}-{run[-1][0]}" if run[1:] else f"step {run[0][0]}"
        lines.append((label, "".join(max(column, key=_SEVERITY.index) for column in columns)))
    return lines + [("no step", marks) for step, marks in rows if step is None]


def drift_line(report: DiffResult) -> str | None:
    """Return a line with the worst row's error by layer, in one step.

    That is the step of the first divergence, or else the step that drifted most.
    """
    measured = [item for item in report.comparisons if item.error]
    if not measured:
        return None
    first = report.first_divergence
    worst = first.comparison if first else max(measured, key=lambda item: item.error or 0)
    by_layer: dict[int, float] = defaultdict(float)
    for item in (item for item in report.comparisons if item.key.step == worst.key.step):
        if item.key.layer is not None and names.stack_of(item.key) == names.stack_of(worst.key):
            by_layer[item.key.layer] = max(by_layer[item.key.layer], item.error or 0)
    if len(by_layer) < 2:
        return (
            None if first else f"drift: the worst row is off by {percent(worst.error or 0)}, at {worst.key}"
        )
    layers = sorted(by_layer)
    at = layers.index(worst.key.layer) if worst.key.layer in by_layer else len(layers) - 1
    shown = {*layers[:: -(-len(layers) // _DRIFT_POINTS)], *layers[max(at - 1, 0) : at + 1], layers[-1]}
    where = "" if worst.key.step is None else f" in step {worst.key.step}"
    points = "  ".join(f"{layer}: {percent(by_layer[layer])}" for layer in sorted(shown))
    return f"drift{where}, worst row by layer:  {points}"
