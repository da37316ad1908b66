"""Formats sets of row and key numbers briefly, for messages."""

from collections.abc import Iterable

_LISTED = 4


def spans(numbers: Iterable[int], through: str = "-") -> str:
    """Write ascending numbers as ranges: "0-3, 7"."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    shown = [str(first) if first == last else f"{first}{through}{last}" for first, last in runs[:_LISTED]]
    return ", ".join(shown) + (f" and {len(runs) - _LISTED} more ranges" if len(runs) > _LISTED else "")


def named(noun: str, numbers: list[int], through: str = "-") -> str:
    if not numbers:
        return f"no {noun}"
    return f"{noun}{'s' if len(numbers) > 1 else ''} {spans(numbers, through)}"
