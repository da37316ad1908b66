"""A line of a report, with the tone that a terminal or a page gives it."""

from typing import Literal, NamedTuple

Tone = Literal["pass", "fail", "error", "warning", "heading", "plain", "aside"]


class Line(NamedTuple):
    text: str  # with control characters spelled out
    tone: Tone = "plain"


def spelled_out(lines: list[Line]) -> list[Line]:
    return [line if line.text.isprintable() else line._replace(text=repr(line.text)[1:-1]) for line in lines]
