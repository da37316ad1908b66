"""`checksame golden record` and `checksame golden list`"""

from pathlib import Path
from typing import Annotated

import typer

from checksame.cli.exits import errors_reported, exit_with
from checksame.cli.options import (
    TIMEOUT,
    Device,
    InProcess,
    Json,
    Texts,
    Timeout,
    backend_option,
    cases_argument,
    option,
)
from checksame.cli.running import finish, start_runner, warm_up

PEERS = ("flashinfer", "flash-attn", "flashmla")
_NEWER_KERNELS = ("flashmla-fp8", "flashmla-sparse-decode", "flashmla-sparse-prefill")  # not in every build

golden = typer.Typer(
    no_args_is_help=True, help="Record backends' outputs, for machines that cannot run them."
)


@golden.command()
def record(
    cases: Annotated[Texts, cases_argument()] = None,
    backend: Annotated[Texts, backend_option(f"By default, the kernels of {', '.join(PEERS)}.")] = None,
    folder: Annotated[
        Path, option("DIR", "The folder of goldens (golden).", "Goldens", "--dir", "--out")
    ] = Path("golden"),
    replace: Annotated[
        bool, option(None, "Also replace goldens whose inputs have changed.", "Goldens", "--replace")
    ] = False,
    device: Device = None,
    timeout: Timeout = TIMEOUT,
    in_process: InProcess = False,
    json_path: Json = None,
) -> None:
    """Run cases, and store sampled rows of each output that agrees with the reference."""
    with errors_reported(json_path, {"findings": []}):
        warm_up(in_process)
        from checksame.backends.registry import choose_device
        from checksame.goldens import record as recorder
        from checksame.problem.named import select
        from checksame.report.check.results import CheckReport
        from checksame.report.check.text import check_lines
        from checksame.report.progress import progress_line
        from checksame.report.text import printable

        chosen = recorder.with_reduced_variants(select(cases or [], choose_device(device)))
        recorder.require_unique_names(chosen)
        runner = start_runner(
            backend or _default_peers(device), device, False, None, False, timeout, in_process
        )
        if not backend:  # of the default peers, each records only the cases that it serves
            runner.required = []
        rows, paths = [], set()
        with runner, progress_line() as show:
            for selected in chosen:
                runner.admit(selected.case)
            # Even with --replace the files are read first, so that a damaged one stops the run early.
            recorder.refuse_stale(folder, [each.name for each in runner.backends], [] if replace else chosen)
            for number, selected in enumerate(chosen, start=1):
                show(f"case {number} of {len(chosen)}: {selected.case.name}")
                ran, recordings = recorder.record(runner, selected)
                rows.append((selected, ran))
                paths |= {recorder.store(folder, recording) for recording in recordings}
        report = CheckReport(runner, rows)
        written = [printable(f"wrote {path} ({path.stat().st_size / 1e3:,.0f} kB)") for path in sorted(paths)]
        fields = {**report.json(), "files": sorted(map(str, paths))}
        finish(report.verdict, [*written, *check_lines(report)], fields, json_path)


def _default_peers(device: str | None) -> list[str]:
    from checksame.backends.adapters import BUILT_IN
    from checksame.backends.registry import choose_device, load_all

    newer = load_all({name: BUILT_IN[name] for name in _NEWER_KERNELS}, choose_device(device))
    return [*PEERS, *(each.name for each in newer.backends)]


@golden.command("list")
def list_(
    folder: Annotated[
        Path | None, option("DIR", "A folder of goldens. By default, the built-in ones.", "Goldens", "--dir")
    ] = None,
) -> None:
    """Say what was recorded, with which versions and on which device."""
    with errors_reported():
        from collections import Counter

        from checksame.errors import ChecksameError
        from checksame.goldens import BUILT_IN_GOLDENS, read_folder
        from checksame.report.findings import aligned

        recordings = read_folder(folder or BUILT_IN_GOLDENS)
        if not recordings:
            raise ChecksameError(f"{folder or BUILT_IN_GOLDENS} holds no goldens")
        sources = Counter(
            (each.backend, *(each.versions.get(key, "") for key in ("backend", "torch", "cuda")), each.device)
            for each in recordings
        )
        heading = ["backend", "version", "torch", "CUDA", "device", "cases"]
        print("\n".join(aligned([heading, *([*source, str(n)] for source, n in sources.items())])))
        exit_with("pass")


def register(app: typer.Typer) -> None:
    app.add_typer(golden, name="golden")
