"""The study decode-as-prefill as a chart: a panel of times for each axis, and one of the tiles' padding."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from checksame.bench.results import Benchmark
from checksame.bench.study import Study
from checksame.report.bench.plot import literal, save
from checksame.report.bench.study import tile_words, times_on

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LABELS = {
    "group": "query heads for each KV head",
    "keys": "keys in a request",
    "batch": "requests",
    "page_size": "page size",
    "cache": "cache type",
}
_LINES = {"CUDA cores": ":", "mma.sync": "-", "wgmma": "--"}
_MARKERS = "xosv^DP"
_COLUMNS = 3

Styles = dict[str, dict[str, Any]]


def write_study_plot(path: Path, benchmark: Benchmark, study: Study) -> None:
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    styles = _styles(benchmark, study)
    figure = Figure((12, 7.6), layout="constrained")
    panels = figure.subplots(len(study.axes) // _COLUMNS + 1, _COLUMNS, squeeze=False).ravel()
    for panel, axis in zip(panels, study.axes, strict=False):
        _draw_times(panel, axis, benchmark, study, styles)
    _draw_padding(panels[len(study.axes)], study, styles)

    labels = [literal(f"{name} ({tile_words(study.tiles.get(name))})") for name in styles]
    lines = [Line2D([], [], **style) for style in styles.values()]
    figure.legend(lines, labels, loc="outside lower center", ncols=3, frameon=False, handlelength=3.5)
    base = study.base
    figure.suptitle(
        literal(
            f"Decode on {benchmark.machine.device}, around {base.batch} requests of {base.keys} keys, "
            f"{base.group * base.kv_heads}/{base.kv_heads} heads, pages of {base.page_size}, {base.cache}"
        )
    )
    save(figure, path)


def _styles(benchmark: Benchmark, study: Study) -> Styles:
    """Return each backend's line style. Markers are hollow, since lines often coincide."""
    timed = {timing.backend for timing in benchmark.timings if timing.run_us}
    return {
        name: {
            "color": f"C{index}",
            "marker": _MARKERS[index % len(_MARKERS)],
            "markerfacecolor": "none",
            "linestyle": _LINES.get(study.tiles[name].unit, "-.") if name in study.tiles else "-.",
            "linewidth": 1.2,
        }
        for index, name in enumerate(benchmark.versions)
        if name in timed
    }


def _draw_times(panel: "Axes", axis: str, benchmark: Benchmark, study: Study, styles: Styles) -> None:
    """Plot floor / time along one axis. Plain times span too wide a range to show how backends differ."""
    shapes = study.along(axis)
    floors = {work.shape: benchmark.machine.floor_us(work) for work in benchmark.works}
    times = [(times_on(benchmark, shape), floors[shape.name]) for shape in shapes.values()]
    for name, style in styles.items():
        served = {place: 100 * floor / on[name] for place, (on, floor) in enumerate(times) if name in on}
        panel.plot([served.get(place, math.nan) for place in range(len(times))], **style)
    panel.axhline(100, color="grey", linewidth=0.8)
    ticks = [literal(str(value)) + f"\n{floors[shape.name]:.0f} µs" for value, shape in shapes.items()]
    panel.set_xticks(range(len(shapes)), ticks, fontsize=8)
    panel.set(ylabel="floor / time (%)", xlim=(-0.3, len(shapes) - 0.7))
    panel.set_xlabel(literal(f"{_LABELS.get(axis, axis)}, and the floor"))
    panel.set_ylim(0, max(105, panel.get_ylim()[1]))
    panel.grid(axis="y", alpha=0.25)


def _draw_padding(panel: "Axes", study: Study, styles: Styles) -> None:
    groups = [shape.group for shape in study.along("group").values()]
    for name, style in styles.items():
        if tile := study.tiles.get(name):
            panel.plot([100 * tile.padding(group) for group in groups], **style)
    panel.set_xticks(range(len(groups)), list(map(str, groups)), fontsize=8)
    panel.set(xlabel=_LABELS["group"], ylabel="padding in the tile's rows (%)", ylim=(-4, 104))
    panel.grid(axis="y", alpha=0.25)
