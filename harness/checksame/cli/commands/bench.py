"""checksame bench"""

import sys
from pathlib import Path
from typing import Annotated

import typer

from checksame.bench.results import Job, Starting
from checksame.bench.supervisor import run_benchmark
from checksame.cli.exits import errors_reported, exit_with
from checksame.report.bench_plot import check_plottable, write_plot
from checksame.report.bench_table import bench_fields, bench_text
from checksame.report.files import write_json
from checksame.report.text import printable


def register(app: typer.Typer) -> None:
    app.command()(bench)


def bench(
    shapes: Annotated[
        list[str] | None,
        typer.Argument(help="Shapes by name or prefix (decode, prefill, mla), named cases or TOML files."),
    ] = None,
    backends: Annotated[
        list[str] | None, typer.Option("--backend", help="Repeatable. Default: ours and the installed peers.")
    ] = None,
    device: Annotated[str | None, typer.Option(help="Default: the GPU. cpu times by the wall clock.")] = None,
    repeats: Annotated[
        int, typer.Option(min=1, help="Timed calls, of which the median counts.")
    ] = Job.repeats,
    timeout: Annotated[
        float, typer.Option(min=0.1, max=86400, help="Seconds for one backend on one shape.")
    ] = Job.timeout,
    json: Annotated[Path | None, typer.Option(help="Write the report to this file.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw a chart: .png, .svg or .pdf.")] = None,
) -> None:
    """Check each backend's output, then time it against the device's floor and its fastest peer."""
    with errors_reported(json, {"shapes": [], "summaries": []}):
        if plot:
            check_plottable(plot)
        try:
            job = Job(tuple(shapes or ()), tuple(backends or ()), device, repeats, timeout)
            benchmark = run_benchmark(job, _show_progress)
        finally:
            _show_progress(None)
        print(bench_text(benchmark))
        if json:
            write_json(json, benchmark.verdict, bench_fields(benchmark))
    with errors_reported():  # a plot that cannot be written must not cost the measurements in the JSON file
        if benchmark.verdict == "error":
            print("checksame: no backend serves these shapes, so nothing was timed", file=sys.stderr)
        elif plot:
            write_plot(plot, benchmark)
    exit_with(benchmark.verdict)


def _show_progress(starting: Starting | None) -> None:
    if sys.stderr.isatty():
        line = printable(f"{starting.shape}: {starting.backend}") if starting else ""
        print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)
