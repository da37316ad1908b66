"""checksame bench"""

import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from checksame.bench.results import Benchmark, Job, Starting
from checksame.bench.study import FULL, NAME, SMALL, TILES, Study
from checksame.bench.supervisor import run_benchmark
from checksame.cli.exits import errors_reported, exit_with, termination_as_interrupt
from checksame.cli.model_options import Model, Tp, layers_of
from checksame.cli.options import (
    REPORTS,
    RUNNING,
    Device,
    Json,
    Texts,
    backend_option,
    option,
)
from checksame.errors import ChecksameError
from checksame.report.bench.plot import check_plottable, write_plot
from checksame.report.bench.saved import read_saved
from checksame.report.bench.study import study_fields, study_text
from checksame.report.bench.study_plot import write_study_plot
from checksame.report.bench.table import bench_fields, bench_text
from checksame.report.files import write_json
from checksame.report.text import printable


def register(app: typer.Typer) -> None:
    app.command()(bench)


def bench(
    shapes: Annotated[
        Texts,
        typer.Argument(
            metavar="SHAPE",
            help=f"Shapes by name or prefix (decode, prefill, mla), named cases or case files; or {NAME}.",
            show_default=False,
        ),
    ] = None,
    backends: Annotated[Texts, backend_option("By default, ours and the installed peers.")] = None,
    device: Device = None,
    repeats: Annotated[
        int, option("N", f"Timed calls, of which the median counts ({Job.repeats}).", RUNNING, min=1)
    ] = Job.repeats,
    timeout: Annotated[
        float,
        option(
            "SECONDS",
            f"For one backend on one shape, compiling aside ({Job.timeout:g}).",
            RUNNING,
            min=0.1,
            max=86400,
        ),
    ] = Job.timeout,
    json: Json = None,
    plot: Annotated[Path | None, option("FILE", "Draw a chart: .png, .svg or .pdf.", REPORTS)] = None,
    saved: Annotated[
        Path | None, option("FILE", "Time nothing: show and draw this saved JSON report.", REPORTS, "--from")
    ] = None,
    model: Model = None,
    tp: Tp = 1,
) -> None:
    """Check each backend's output, then time it against the device's floor and its fastest peer."""
    if saved and json:  # outside the block below, whose error report could overwrite the saved one
        raise typer.BadParameter("--from reads a report and writes none", param_hint="--json")
    with errors_reported(json, {"shapes": [], "summaries": []}):
        if plot:
            check_plottable(plot)
        job = Job(
            tuple(shapes or ()), tuple(backends or ()), device, repeats, timeout, layers=layers_of(model, tp)
        )
        benchmark, study = _read(saved, job) if saved else _measure(job)
        print(study_text(benchmark, study) if study else bench_text(benchmark))
        if json:
            fields = study_fields(benchmark, study) if study else {}
            write_json(json, benchmark.verdict, bench_fields(benchmark) | fields)
    with errors_reported():  # from here on, no error may cost the measurements in the JSON file
        if not any(timing.run_us for timing in benchmark.timings):
            print("checksame: no backend served these shapes, so nothing was timed", file=sys.stderr)
        elif plot and study:
            write_study_plot(plot, benchmark, study)
        elif plot:
            write_plot(plot, benchmark)
    exit_with(benchmark.verdict)


def _read(path: Path, job: Job) -> tuple[Benchmark, Study | None]:
    if job.backends or job.layers or set(job.shapes) - {NAME}:
        raise ChecksameError("--from shows a whole report, so it takes no shapes, --model or --backend")
    benchmark, study = read_saved(path)
    if job.shapes and not study:
        raise ChecksameError(f"{path} is no report of {NAME}")
    return benchmark, study


def _measure(job: Job) -> tuple[Benchmark, Study | None]:
    study = None
    if NAME in job.shapes:
        if len(set(job.shapes)) > 1 or job.layers:
            raise ChecksameError(f"{NAME} is a study with shapes of its own: run it alone")
        study = SMALL if (job.device or "").lower().startswith("cpu") else FULL
        job = replace(job, shapes=study.shapes(), defaults=tuple(TILES))
    try:
        with termination_as_interrupt():
            return run_benchmark(job, _show_progress), study
    finally:
        _show_progress(None)


def _show_progress(starting: Starting | None) -> None:
    if sys.stderr.isatty():
        line = printable(f"{starting.shape}: {starting.backend}") if starting else ""
        print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)
