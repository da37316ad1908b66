"""`checksame fuzz`"""

import math
import os
import secrets
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from checksame.cli.defaults import with_settings
from checksame.cli.exits import errors_reported, termination_as_interrupt
from checksame.cli.model_options import Model, Tp, layers_of
from checksame.cli.options import (
    REPORTS,
    RUNNING,
    TIMEOUT,
    Against,
    Backends,
    Device,
    Html,
    InProcess,
    Json,
    Junit,
    Known,
    NoKnown,
    Strict,
    Texts,
    Timeout,
    Verbose,
    option,
)
from checksame.cli.running import finish, start_runner, warm_up
from checksame.errors import ChecksameError
from checksame.report.html import page_on_error
from checksame.report.junit import fuzz_entries
from checksame.report.text import printable

_DEFAULT_SECONDS = 60.0
_LENGTH, _DRAW = "How long", "What to draw (lists may be comma-separated)"


def fuzz(
    backend: Backends = None,
    time: Annotated[
        float | None, option("SECONDS", "Stop after this time (60, without --examples).", _LENGTH)
    ] = None,
    examples: Annotated[int | None, option("N", "Stop after so many distinct cases.", _LENGTH, min=1)] = None,
    shrink_time: Annotated[float, option("SECONDS", "For shrinking each failure (30).", _LENGTH, min=0)] = 30,
    max_findings: Annotated[
        int, option("N", "Drop a backend after so many findings with different causes (5).", _LENGTH, min=1)
    ] = 5,
    seed: Annotated[int | None, option("N", "Repeats a campaign. By default, a new one.", _DRAW)] = None,
    dtype: Annotated[Texts, option("DTYPES", "Only these, such as bf16.", _DRAW)] = None,
    head_dim: Annotated[Texts, option("DIMS", "Only these, such as 128 or 192/128 (QK/V).", _DRAW)] = None,
    page_size: Annotated[Texts, option("SIZES", "Only these page sizes.", _DRAW)] = None,
    heads: Annotated[Texts, option("Q/KV", "Only these, such as 32/8 (query/KV).", _DRAW)] = None,
    window: Annotated[Texts, option("WIDTHS", "Only these values of window_left; or none.", _DRAW)] = None,
    set_: Annotated[
        Texts,
        option("KEY=VALUES", "Only these for a key of case files, such as chunk_size=64.", _DRAW, "--set"),
    ] = None,
    options: Annotated[
        Texts, option("FEATURES", "Only these, such as window, tree or fp8_cache; or none.", _DRAW)
    ] = None,
    options_at_once: Annotated[int, option("N", "At most so many options in one case (2).", _DRAW)] = 2,
    without: Annotated[
        Texts, option("FEATURES", "Never these, such as mla, hnd or nan_slots.", _DRAW)
    ] = None,
    max_keys: Annotated[int | None, option("N", "At most so many keys in a request.", _DRAW)] = None,
    max_queries: Annotated[int | None, option("N", "At most so many queries in a request.", _DRAW)] = None,
    strict: Strict = False,
    known: Known = None,
    no_known: NoKnown = False,
    device: Device = None,
    jobs: Annotated[
        int | None,
        option("N", "Worker processes. By default, 2 on a CPU and up to 8 on a GPU.", RUNNING, min=1),
    ] = None,
    timeout: Timeout = TIMEOUT,
    in_process: InProcess = False,
    save: Annotated[
        Path,
        option(
            "DIR", "For failing cases and their scripts (failures). Those saved before run first.", REPORTS
        ),
    ] = Path("failures"),
    verbose: Verbose = False,
    json_path: Json = None,
    junit_path: Junit = None,
    html: Html = None,
    against: Against = None,
    model: Model = None,
    tp: Tp = 1,
) -> None:
    """Draw page layouts, check backends on them, and shrink and save what fails."""
    with (
        errors_reported(json_path, {"findings": []}, junit_path),
        page_on_error(html),
        termination_as_interrupt(not in_process),
    ):
        for flag, value in (("--time", time), ("--max-keys", max_keys), ("--max-queries", max_queries)):
            if value is not None and not value > 0:
                raise ChecksameError(f"{flag} must be positive, not {value}")
        if in_process and (jobs or 1) > 1:
            raise ChecksameError(f"--jobs {jobs} needs worker processes, and --in-process has none")
        if save.exists() and not save.is_dir():
            raise ChecksameError(f"--save needs a folder, and {save} is a file")

        # Examples are small: more threads gain little, and on a busy machine they spin for one another.
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        warm_up(in_process)
        # Or Hypothesis leaves a folder wherever the command is run.
        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        os.environ.setdefault("HYPOTHESIS_STORAGE_DIRECTORY", str(caches / "checksame" / "hypothesis"))
        from checksame.fuzz import Budget, Campaign, Limits, Summary
        from checksame.fuzz.saved import earlier_failures
        from checksame.fuzz.words import scope_from
        from checksame.report.fuzz.terminal import FuzzReport
        from checksame.report.progress import progress_line
        from checksame.running.pool import default_jobs

        settings = [*(set_ or []), *(f"window_left={widths}" for widths in window or [])]
        narrowing = (dtype, head_dim, page_size, options or None, without, options_at_once, heads, settings)
        scope = replace(scope_from(*narrowing), layers=layers_of(model, tp))
        seconds = time or (math.inf if examples else _DEFAULT_SECONDS)
        budget = Budget(examples or math.inf, seconds, shrink_time, max_findings)
        with (
            start_runner(
                backend, device, strict, known, no_known, timeout, in_process, against=against
            ) as runner,
            progress_line() as show,
        ):
            jobs = jobs or default_jobs(runner)
            limits = Limits.on(runner.device.type, runner.free_bytes, jobs).up_to(max_keys, max_queries)
            earlier = earlier_failures(save, [info.name for info in runner.backends])

            def on_progress(summary: Summary) -> None:
                show(report.progress())
                with suppress(ChecksameError):  # tried again, and reported, at the end
                    report.save_new_findings(save)

            chosen_seed = secrets.randbelow(10**6) if seed is None else seed
            campaign = Campaign(runner, budget, chosen_seed, scope, limits, on_progress, None, jobs, earlier)
            report = FuzzReport(runner, campaign.summary)
            campaign.run()
            try:
                report.save_new_findings(save)
                report.save_scripts_of_mods(save)
            except ChecksameError as error:  # the report holds the cases that have no file
                print(f"checksame: {printable(str(error))}", file=sys.stderr)
        junit, whole = (junit_path, fuzz_entries(report)), report.lines(verbose=True)
        found = report.summary.findings
        finish(report.verdict, report.lines(verbose), report.json(), json_path, html, found, junit, whole)


def register(app: typer.Typer) -> None:
    app.command()(with_settings(fuzz))
