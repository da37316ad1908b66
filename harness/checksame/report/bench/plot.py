"""A benchmark run as a bar chart: how near each backend comes to each shape's floor."""

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from checksame.bench.results import Benchmark
from checksame.errors import ChecksameError
from checksame.report.text import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SUFFIXES = (".png", ".svg", ".pdf")


def check_plottable(path: Path) -> None:
    """Raise if no plot can be written to `path`. Call it before the run, so that no measurement is lost."""
    if path.suffix.lower() not in _SUFFIXES:
        raise ChecksameError(f"a plot's name must end in {', '.join(_SUFFIXES)}: {path}")
    if find_spec("matplotlib") is None:
        raise ChecksameError("a plot needs matplotlib: pip install matplotlib")


def write_plot(path: Path, benchmark: Benchmark) -> None:
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    timed = {work: [t for t in benchmark.on(work) if t.run_us] for work in benchmark.works}
    backends = [
        name for name in benchmark.versions if any(t.backend == name for ts in timed.values() for t in ts)
    ]
    colours = {name: f"C{index}" for index, name in enumerate(backends)}
    figure = Figure((9, 2 + 0.16 * sum(len(timings) + 1 for timings in timed.values())), layout="constrained")
    axes, row, ticks = figure.subplots(), 0, []
    for work, timings in timed.items():
        ticks.append(row + (len(timings) - 1) / 2)
        for timing in timings:
            assert timing.run_us
            share = 100 * benchmark.machine.floor_us(work) / timing.run_us
            bar = axes.barh(row, share, height=0.9, color=colours[timing.backend])
            axes.bar_label(bar, [f"{timing.run_us:.1f} µs"], padding=3, fontsize=7)
            row += 1
        row += 1
    axes.axvline(100, color="grey", linewidth=0.8, linestyle="--")
    axes.set_yticks(ticks, [literal(work.shape) for work in timed])
    axes.set(xlabel="floor / time (%)", title=literal(benchmark.machine.device), ylim=(row - 1, -1))
    axes.set_xlim(0, max(112, axes.get_xlim()[1] * 1.05))
    patches = [Patch(color=colour) for colour in colours.values()]
    figure.legend(patches, list(map(literal, colours)), loc="outside lower center", ncols=4, frameon=False)
    save(figure, path)


def save(figure: "Figure", path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(path, dpi=130)
    except OSError as error:
        raise ChecksameError(f"cannot write {path}: {error.strerror}") from error


def literal(text: str) -> str:
    """Escape a name, so that matplotlib does not read it as mathtext."""
    return printable(text).replace("$", r"\$")
