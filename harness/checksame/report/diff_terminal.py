"""A diff on the terminal: its progress on stderr, and its report on stdout."""

import sys
import time

from rich.console import Console
from rich.text import Text

from checksame.dumps.describe import lines
from checksame.dumps.results import DiffReport

_STYLES = {
    "pass": "bold green",
    "fail": "bold red",
    "error": "bold red",
    "warning": "yellow",
    "heading": "bold",
    "plain": "",
    "aside": "dim",
}


def print_diff(report: DiffReport) -> None:
    console = Console(soft_wrap=True)
    for text, tone in lines(report):
        encodable = text.encode(console.encoding, "backslashreplace").decode(console.encoding)
        console.print(Text(encodable, style=_STYLES[tone]))


class ProgressLine:
    """Silent for a short run. It rewrites one line on a terminal, and adds a line now and then to a log."""

    def __init__(self, quiet_seconds: float = 2.0) -> None:
        self._terminal = sys.stderr.isatty()
        self._due = time.monotonic() + quiet_seconds
        self._shown = False

    def __call__(self, stage: str, done: int, total: int) -> None:
        if (now := time.monotonic()) < self._due:
            return
        self._due, self._shown = now + (0.2 if self._terminal else 5.0), True
        text = f"{stage}: {done:,} of {total:,}"
        print(f"\r{text}\x1b[K" if self._terminal else f"{text}\n", end="", file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._shown and self._terminal:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
