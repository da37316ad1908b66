"""A diff or a replay on the terminal: its progress on stderr, and its report on stdout."""

import sys
import threading
import time
from collections.abc import Iterable

from rich.console import Console
from rich.text import Text

from checksame.dumps.lines import Line

_STYLES = {
    "pass": "bold green",
    "fail": "bold red",
    "error": "bold red",
    "warning": "yellow",
    "heading": "bold",
    "plain": "",
    "aside": "dim",
}


def print_lines(lines: Iterable[Line]) -> None:
    console = Console(soft_wrap=True)
    for text, tone in lines:
        encodable = text.encode(console.encoding, "backslashreplace").decode(console.encoding)
        console.print(Text(encodable, style=_STYLES[tone]))


class ProgressLine:
    """Silent for a short run. It rewrites one line on a terminal, and adds a line now and then to a log.

    A thread does the printing, so that the clock runs on through one huge tensor.
    """

    def __init__(self, quiet_seconds: float = 2.0) -> None:
        self._state = ("listing files", 0, 0)
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._show, args=(quiet_seconds,), daemon=True)
        self._thread.start()

    def __call__(self, stage: str, done: int, total: int) -> None:
        self._state = (stage, done, total)

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _show(self, wait: float) -> None:
        started, terminal, shown = time.monotonic(), sys.stderr.isatty(), False
        while not self._closed.wait(wait):
            stage, done, total = self._state
            count = f": {done:,} of {total:,}" if total else ""
            text = f"{stage}{count} ({time.monotonic() - started:.0f} s)"
            print(f"\r{text}\x1b[K" if terminal else f"{text}\n", end="", file=sys.stderr, flush=True)
            wait, shown = 0.25 if terminal else 5.0, True
        if shown and terminal:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
