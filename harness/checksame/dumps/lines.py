"""A line of a report, with the tone that a terminal or a page gives it."""

import shlex
from pathlib import Path
from typing import Literal, NamedTuple

Tone = Literal["pass", "fail", "error", "warning", "heading", "plain", "aside"]


class Line(NamedTuple):
    text: str  # with control characters spelled out
    tone: Tone = "plain"


def spelled_out(lines: list[Line]) -> list[Line]:
    return [line if line.text.isprintable() else line._replace(text=repr(line.text)[1:-1]) for line in lines]


def percent(share: float) -> str:
    return f"{100 * share:.3g}%" if share >= 0.1 else f"{100 * share:.2g}%"


def saved_line(saved: Path | str) -> str:
    """Say where a wrong call was saved as a case, or why it was not."""
    if isinstance(saved, Path):
        return f"saved as a case: {shlex.join(['checksame', 'check', str(saved)])}"
    return f"not saved as a case: {saved}"
