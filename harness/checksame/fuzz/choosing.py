"""Cheap draws. Building a strategy costs more than drawing from it, so these reuse theirs."""

from collections.abc import Sequence
from functools import lru_cache
from typing import TypeVar

from hypothesis import strategies as st

_T = TypeVar("_T")


@lru_cache(maxsize=4096)
def _integers(least: int, most: int) -> st.SearchStrategy[int]:
    return st.integers(least, most)


def between(draw: st.DrawFn, least: int, most: int) -> int:
    return draw(_integers(least, most))


def pick(draw: st.DrawFn, choices: Sequence[_T]) -> _T:
    """Shrinks towards the first. Repeat a choice to make it likelier."""
    return choices[between(draw, 0, len(choices) - 1)]


def rarely(draw: st.DrawFn, one_in: int) -> bool:
    return between(draw, 1, one_in) == one_in
