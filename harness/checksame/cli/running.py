"""The options and the ending that `check` and `fuzz` share."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from checksame.cli.exits import exit_with
from checksame.errors import ChecksameError
from checksame.report.files import Verdict, write_json
from checksame.report.junit import Entry, write_junit
from checksame.report.text import printable

if TYPE_CHECKING:
    from checksame.checks import Finding
    from checksame.running.runner import Runner

TIMEOUT = 20.0

Backends = Annotated[
    list[str] | None,
    typer.Option(
        "--backend",
        "-b",
        help="A name from `checksame backends`, module:function or file.py:function. Repeat it for several. "
        "By default, all that can run here.",
    ),
]
Device = Annotated[
    str | None, typer.Option(help="cpu, cuda or cuda:N. By default, the GPU where there is one.")
]
Strict = Annotated[bool, typer.Option("--strict", help="Fail undeclared lower precision.")]
Known = Annotated[list[Path] | None, typer.Option(help="A file of known faults, beside the built-in list.")]
NoKnown = Annotated[bool, typer.Option("--no-known", help="Leave out the built-in list of known faults.")]
Timeout = Annotated[
    float, typer.Option(help="Seconds for one call of a kernel, compiling aside; longer is a hang.")
]
InProcess = Annotated[
    bool,
    typer.Option(
        "--in-process",
        help="No worker process, for debuggers and sanitizers. Crashes and hangs are not caught.",
    ),
]
Junit = Annotated[Path | None, typer.Option("--junit", help="Also write JUnit XML to this file.")]
Json = Annotated[Path | None, typer.Option("--json", help="Also write the report to this file.")]
Html = Annotated[Path | None, typer.Option("--html", help="Also write the findings as one page.")]


def start_runner(
    backends: list[str] | None,
    device: str | None,
    strict: bool,
    known: list[Path] | None,
    no_known: bool,
    timeout: float = TIMEOUT,
    in_process: bool = False,
    also: Sequence[str] = (),
) -> "Runner":
    if not timeout > 0:
        raise ChecksameError(f"--timeout must be positive, not {timeout}")
    from checksame.running.isolation import IsolatedRunner
    from checksame.running.known import BUILT_IN_FAULTS, load_faults
    from checksame.running.runner import Runner

    faults = load_faults([*(known or []), *([] if no_known else [BUILT_IN_FAULTS])])
    if in_process:
        return Runner(backends or [], device, strict=strict, known=faults, also=also)
    return IsolatedRunner(backends or [], device, strict=strict, known=faults, also=also, timeout=timeout)


def warm_up(in_process: bool) -> None:
    """Call it before importing torch: the worker's own import then runs beside that one."""
    if not in_process:
        from checksame.running import forking

        forking.warm_up()


def finish(
    verdict: Verdict,
    lines: Sequence[str],
    fields: Mapping[str, Any],
    json_path: Path | None,
    html: Path | None = None,
    findings: Sequence["Finding"] = (),
    junit: tuple[Path | None, Iterable[Entry]] = (None, ()),
) -> NoReturn:
    """Prints first, so that a report file that cannot be written loses nothing."""
    try:
        print("\n".join(lines), flush=True)
    finally:
        if json_path is not None:
            write_json(json_path, verdict, fields)
        if junit[0] is not None:
            write_junit(junit[0], junit[1])
        if html is not None:
            from checksame.report.html_findings import write_findings_page

            write_findings_page(html, verdict, findings, lines)
    if verdict == "error":
        print(f"checksame: {printable(fields['error'])}", file=sys.stderr)
    exit_with(verdict)
