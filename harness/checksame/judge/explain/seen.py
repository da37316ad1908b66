"""Summarises which keys some rows attended to, as plain values that a report can draw."""

from typing import Literal

import torch
from torch import Tensor

from checksame.judge.explain.evidence import Runs, SeenKeys
from checksame.judge.explain.excerpt import Guess
from checksame.judge.explain.suspect import Suspect

_WRONG_ROWS, _ROWS = 48, 64


def _evenly(numbers: list[int], most: int) -> set[int]:
    return {numbers[step * (len(numbers) - 1) // (most - 1)] for step in range(most)} if numbers else set()


def rows_to_draw(wrong: list[int], queries: int) -> list[int]:
    chosen = _evenly(wrong, _WRONG_ROWS)
    return sorted(chosen | _evenly(sorted(set(range(queries)) - set(wrong)), _ROWS - len(chosen)))


def wrong_rows_to_draw(suspect: Suspect, right_rows_too: bool = False) -> list[int]:
    """Sample the rows that are wrong under the suspect's worst head."""
    wrong = suspect.wrong[:, suspect.head].nonzero().flatten().tolist()
    return rows_to_draw(wrong, suspect.queries if right_rows_too else 0)


def visible_under(guess: Guess, suspect: Suspect, rows: list[int]) -> Tensor:
    """Return booleans [rows, keys]: the keys that a hypothesis shows these rows, under the worst head."""
    chosen = (torch.tensor(numbers, device=suspect.got.device) for numbers in (rows, [suspect.head]))
    return ~guess.edit(suspect.excerpt(*chosen)).hidden


def seen_keys(
    suspect: Suspect, rows: list[int], counts: Tensor, source: Literal["census", "hypothesis"]
) -> SeenKeys:
    """Summarise for a report which keys some rows read. `counts` is [rows, keys]."""
    return SeenKeys(suspect.request, suspect.head, tuple(zip(rows, map(_runs, counts), strict=True)), source)


def _runs(counts: Tensor) -> Runs:
    times, lengths = counts.long().unique_consecutive(return_counts=True)
    runs = zip(lengths.cumsum(0).tolist(), lengths.tolist(), times.tolist(), strict=True)
    return tuple((end - length, end, count) for end, length, count in runs if count)
