"""How the commands that run backends start and end."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from checksame.cli.exits import exit_with
from checksame.cli.options import TIMEOUT
from checksame.errors import ChecksameError
from checksame.report.files import Verdict, write_json
from checksame.report.junit import Entry, write_junit
from checksame.report.text import printable

if TYPE_CHECKING:
    from checksame.checks import Finding
    from checksame.running.runner import Runner


def start_runner(
    backends: list[str] | None,
    device: str | None,
    strict: bool,
    known: list[Path] | None,
    no_known: bool,
    timeout: float = TIMEOUT,
    in_process: bool = False,
    also: Sequence[str] = (),
    against: str | None = None,
) -> "Runner":
    if not timeout > 0:
        raise ChecksameError(f"--timeout must be positive, not {timeout}")
    from checksame.running.isolation import IsolatedRunner
    from checksame.running.known import BUILT_IN_FAULTS, load_faults, warnings_about
    from checksame.running.runner import Runner

    faults = load_faults([*(known or []), *([] if no_known else [BUILT_IN_FAULTS])])
    for warning in warnings_about(faults):
        print(f"checksame: warning: {printable(warning)}", file=sys.stderr)
    options: dict[str, Any] = {"strict": strict, "known": faults, "also": also, "against": against}
    if in_process:
        return Runner(backends or [], device, **options)
    return IsolatedRunner(backends or [], device, timeout=timeout, **options)


def warm_up(in_process: bool) -> None:
    """Start the fork server. Call this before importing torch, so that the two imports overlap."""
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
    page_lines: Sequence[str] = (),  # the whole report, for the web page
) -> NoReturn:
    """Print the report, write its files and exit. Printing comes first, since a file may be unwritable."""
    try:
        print("\n".join(lines), flush=True)
    finally:
        if json_path is not None:
            write_json(json_path, verdict, fields)
        if junit[0] is not None:
            write_junit(junit[0], junit[1])
        if html is not None:
            from checksame.report.html_findings import write_findings_page

            write_findings_page(html, verdict, findings, page_lines)
    if verdict == "error":
        print(f"checksame: {printable(fields['error'])}", file=sys.stderr)
    exit_with(verdict)
