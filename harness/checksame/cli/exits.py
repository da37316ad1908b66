"""Exit statuses, and the one place where an error becomes a line of text."""

import signal
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

import typer

from checksame.errors import ChecksameError
from checksame.report.files import Verdict, remove_stale, write_json
from checksame.report.junit import error_entries, write_junit
from checksame.report.text import printable

_STATUS = {"pass": 0, "fail": 1, "error": 2}


def exit_with(verdict: Verdict) -> NoReturn:
    raise typer.Exit(_STATUS[verdict])


@contextmanager
def errors_reported(
    json_path: Path | None = None, empty: Mapping[str, Any] | None = None, junit_path: Path | None = None
) -> Iterator[None]:
    """End a command that raised or was interrupted with status 2. Status 1 would claim a difference.

    The JSON report then has the verdict "error", the message, and the command's `empty` fields. Earlier
    reports are removed first, so that none is left even if the process is killed.
    """
    remove_stale(json_path, junit_path)
    try:
        yield
    except (typer.Exit, typer.Abort, typer.BadParameter):
        raise
    except (Exception, KeyboardInterrupt) as error:
        message = "interrupted" if isinstance(error, KeyboardInterrupt) else str(error)
        if not isinstance(error, ChecksameError | KeyboardInterrupt):
            traceback.print_exc()
            message = f"internal error: {error!r}"
        print(f"checksame: {printable(message)}", file=sys.stderr)
        if json_path is not None:
            with suppress(ChecksameError):
                write_json(json_path, "error", {"error": message, **(empty or {})})
        if junit_path is not None:
            with suppress(ChecksameError):
                write_junit(junit_path, error_entries(message))
        exit_with("error")


@contextmanager
def termination_as_interrupt(wanted: bool = True) -> Iterator[None]:
    """Treat SIGTERM and SIGHUP like Ctrl-C, so that a CI job's time limit still gets a report.

    That is not wanted where kernels run in this process: one that hangs would keep the handler from running.
    """
    numbers = [n for n in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(n) == signal.SIG_DFL]
    if not wanted or threading.current_thread() is not threading.main_thread():
        numbers = []
    for number in numbers:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
