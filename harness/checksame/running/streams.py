"""Keeps a closed pipe or a full disk on standard output from changing a verdict."""

import io
import os
import sys
from typing import Any


class _Output(io.FileIO):
    """A file descriptor that drops what it cannot write, and remembers the error."""

    error: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            self.error = error
            return len(data)


def tolerate_write_errors() -> _Output:
    """Replace sys.stdout and sys.stderr with streams that never raise. Return the one under sys.stdout."""
    raws = []
    for name in ("stdout", "stderr"):
        old = getattr(sys, name) or os.fdopen(os.open(os.devnull, os.O_WRONLY), "w", closefd=False)
        raws.append(raw := _Output(old.fileno(), "w", closefd=False))
        by_line = old.line_buffering or old.write_through
        # With "backslashreplace", an ASCII locale does not cost the report either.
        stream = io.TextIOWrapper(
            io.BufferedWriter(raw), old.encoding, "backslashreplace", line_buffering=by_line
        )
        setattr(sys, name, stream)
    return raws[0]
