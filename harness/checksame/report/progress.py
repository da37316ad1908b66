"""A progress line on standard error."""

import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from checksame.report.text import printable

_ERASE = "\r\x1b[K"


@contextmanager
def progress_line() -> Iterator[Callable[[str], None]]:
    """Shows progress: in place on a terminal, and as a line every ten seconds in a log."""
    live = sys.stderr.isatty()
    due = 0.0

    def show(text: str) -> None:
        nonlocal due
        if time.monotonic() >= due:
            due = time.monotonic() + (0.05 if live else 10)
            text = printable(text)
            sys.stderr.write(_ERASE + text[: shutil.get_terminal_size().columns - 1] if live else text + "\n")
            sys.stderr.flush()

    try:
        yield show
    finally:
        if live:
            sys.stderr.write(_ERASE)
