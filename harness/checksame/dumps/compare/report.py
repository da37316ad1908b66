"""The object that `checksame.diff` returns."""

from checksame.dumps.compare import describe
from checksame.dumps.compare.results import DiffResult


class DiffReport(DiffResult):
    """What a diff found. Its text is the report that the command prints."""

    def __repr__(self) -> str:
        return f"<DiffReport: {str(self).splitlines()[0]}>"

    def __str__(self) -> str:
        return "\n".join(line.text for line in describe.lines(self))
