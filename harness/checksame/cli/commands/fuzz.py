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
from checksame.cli.exits import errors_reported
from checksame.cli.running import (
    TIMEOUT,
    Backends,
    Device,
    Html,
    InProcess,
    Json,
    Junit,
    Known,
    NoKnown,
    Strict,
    Timeout,
    finish,
    start_runner,
    warm_up,
)
from checksame.errors import ChecksameError
from checksame.report.html import page_on_error
from checksame.report.junit import fuzz_entries
from checksame.report.text import printable

_DEFAULT_SECONDS = 60.0
_Words = list[str] | None


def _limit(text: str) -> typer.models.OptionInfo:
    return typer.Option(help=text, rich_help_panel="What to draw (lists may be comma-separated)")


def fuzz(
    backend: Backends = None,
    time: Annotated[float | None, typer.Option(help="Seconds; 60 if --examples is not given either.")] = None,
    examples: Annotated[int | None, typer.Option(min=1, help="Stop after so many distinct cases.")] = None,
    seed: Annotated[int | None, typer.Option(help="Repeats a campaign. By default, a new one.")] = None,
    save: Annotated[Path, typer.Option(help="The folder for failing cases and scripts.")] = Path("failures"),
    shrink_time: Annotated[float, typer.Option(min=0, help="Seconds for shrinking each failure.")] = 30,
    max_findings: Annotated[
        int, typer.Option(min=1, help="A backend leaves after so many findings of different causes.")
    ] = 5,
    jobs: Annotated[
        int | None, typer.Option(min=1, help="Worker processes. By default, 2 on a CPU and up to 6 on a GPU.")
    ] = None,
    dtype: Annotated[_Words, _limit("Only these of fp16 and bf16.")] = None,
    head_dim: Annotated[_Words, _limit("Only these head dims, such as 128 or 192/128 (QK/V).")] = None,
    page_size: Annotated[_Words, _limit("Only these page sizes.")] = None,
    options: Annotated[
        _Words, _limit("Only these of window, soft_cap, sinks, rope, fp8_cache and fp8_out; or none.")
    ] = None,
    options_at_once: Annotated[int, _limit("At most so many of those options in one case.")] = 2,
    without: Annotated[_Words, _limit("Never these features, such as mla, paged, hnd or nan_slots.")] = None,
    max_keys: Annotated[int | None, _limit("At most so many keys in a request.")] = None,
    device: Device = None,
    strict: Strict = False,
    known: Known = None,
    no_known: NoKnown = False,
    timeout: Timeout = TIMEOUT,
    in_process: InProcess = False,
    json_path: Json = None,
    junit_path: Junit = None,
    html: Html = None,
) -> None:
    """Draw page layouts, check backends on them, and shrink and save what fails."""
    with errors_reported(json_path, {"findings": []}, junit_path), page_on_error(html):
        for flag, value in (("--time", time), ("--max-keys", max_keys)):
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
        from checksame.fuzz.words import scope_from
        from checksame.report.fuzz.terminal import FuzzReport
        from checksame.report.progress import progress_line
        from checksame.running.pool import default_jobs

        scope = scope_from(dtype, head_dim, page_size, options or None, without, options_at_once)
        seconds = time or (math.inf if examples else _DEFAULT_SECONDS)
        budget = Budget(examples or math.inf, seconds, shrink_time, max_findings)
        with (
            start_runner(backend, device, strict, known, no_known, timeout, in_process) as runner,
            progress_line() as show,
        ):
            jobs = jobs or default_jobs(runner)
            limits = Limits.on(runner.device.type, runner.free_bytes, jobs)
            if max_keys:
                limits = replace(limits, keys=max_keys, queries=min(limits.queries, max_keys))

            def on_progress(summary: Summary) -> None:
                show(report.progress())
                with suppress(ChecksameError):  # tried again, and reported, at the end
                    report.save_new_findings(save)

            chosen_seed = secrets.randbelow(10**6) if seed is None else seed
            campaign = Campaign(runner, budget, chosen_seed, scope, limits, on_progress, jobs=jobs)
            report = FuzzReport(runner, campaign.summary)
            campaign.run()
        try:
            report.save_new_findings(save)
        except ChecksameError as error:  # the report then holds the cases themselves
            print(f"checksame: {printable(str(error))}", file=sys.stderr)
        junit = (junit_path, fuzz_entries(report))
        finish(report.verdict, report.lines(), report.json(), json_path, html, report.summary.findings, junit)


def register(app: typer.Typer) -> None:
    app.command()(with_settings(fuzz))
