"""`checksame check`"""

from typing import Annotated

import typer

from checksame.cli.exits import errors_reported
from checksame.cli.running import Backends, Device, Json, Known, NoKnown, Strict, finish, start_runner


def check(
    cases: Annotated[
        list[str] | None,
        typer.Argument(
            help="Named cases or groups, case files, or folders of them. By default, all named cases."
        ),
    ] = None,
    backend: Backends = None,
    device: Device = None,
    strict: Strict = False,
    known: Known = None,
    no_known: NoKnown = False,
    full: Annotated[bool, typer.Option("--full", help="Do not reduce large named cases on a CPU.")] = False,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Say why cases are unsupported.")] = False,
    list_only: Annotated[bool, typer.Option("--list", help="Describe the cases, and run nothing.")] = False,
    json_path: Json = None,
) -> None:
    """Check backends against the float64 reference on named cases or case files."""
    with errors_reported(json_path, {"findings": []}):
        from checksame.backends.registry import choose_device
        from checksame.problem.describe import describe
        from checksame.problem.named import select
        from checksame.report.check import CheckReport
        from checksame.report.findings import aligned
        from checksame.report.progress import progress_line

        chosen = select(cases or [], choose_device(device), full or list_only)
        if list_only:
            print("\n".join(aligned([[selected.case.name, describe(selected.case)] for selected in chosen])))
            return
        runner = start_runner(backend, device, strict, known, no_known)
        for selected in chosen:
            runner.admit(selected.case)
        rows = []
        with progress_line() as show:
            for number, selected in enumerate(chosen, start=1):
                show(f"case {number} of {len(chosen)}: {selected.case.name}")
                rows.append((selected, runner.run(selected.case, differences=True)))
        report = CheckReport(runner, rows)
        finish(report.verdict, report.lines(verbose), report.json(), json_path)


def register(app: typer.Typer) -> None:
    app.command()(check)
