"""Exit statuses, and the one place where an error becomes a line of text."""

import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

import typer

from checksame.errors import ChecksameError
from checksame.report.files import Verdict, write_json
from checksame.report.junit import error_entries, write_junit
from checksame.report.text import printable

_STATUS = {"pass": 0, "fail": 1, "error": 2}


def exit_with(verdict: Verdict) -> NoReturn:
    raise typer.Exit(_STATUS[verdict])


@contextmanager
def errors_reported(
    json_path: Path | None = None, empty: Mapping[str, Any] | None = None, junit_path: Path | None = None
) -> Iterator[None]:
    """Ends a command that raised with status 2, never 1, which would claim a difference.

    The JSON report then has the verdict "error", the message, and the command's `empty` fields.
    """
    try:
        yield
    except (typer.Exit, typer.Abort, typer.BadParameter, BrokenPipeError):
        raise
    except Exception as error:
        message = str(error)
        if not isinstance(error, ChecksameError):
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
