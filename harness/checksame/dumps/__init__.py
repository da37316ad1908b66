"""Compares folders of dumped tensors, and says where two runs first part ways.

Data moves one way: `read`, `pair`, `compare`. `replay` recomputes attention calls; only it imports torch.
"""

from typing import Any

from checksame.dumps.compare.report import DiffReport
from checksame.dumps.compare.run import compare
from checksame.dumps.options import Options, PathLike
from checksame.dumps.read.producers import Progress

__all__ = ["DiffReport", "NotSame", "assert_same", "diff"]


class NotSame(AssertionError):
    """Two dumps differ, or could not be compared in full. The message is the whole report."""

    report: DiffReport


def diff(a: PathLike, b: PathLike, *, progress: Progress | None = None, **options: Any) -> DiffReport:
    """Compares two folders or two files. The options are the flags of `checksame diff`; see `Options`.

    Raises ChecksameError for a bad option or path. A damaged file gives a report with the verdict "error".
    """
    return compare(a, b, Options(**options), progress)


def assert_same(a: PathLike, b: PathLike, **options: Any) -> DiffReport:
    """Like `diff`, but raises NotSame unless the verdict is "pass"."""
    __tracebackhide__ = True
    report = diff(a, b, **options)
    if not report.ok:
        error = NotSame(str(report))
        error.report = report
        raise error
    return report
