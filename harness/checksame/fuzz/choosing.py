"""Every choice is a whole number in a range, the least being the plainest.

Hypothesis makes the choices for a strategy, and shrinks them. A seeded generator can make them too.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TypeVar

from hypothesis import strategies as st

_T = TypeVar("_T")
Between = Callable[[int, int], int]  # both ends included, as in random.randint


@lru_cache(maxsize=4096)
def _integers(least: int, most: int) -> st.SearchStrategy[int]:
    """Building a strategy costs more than drawing from it."""
    return st.integers(least, most)


def drawing(draw: Callable[[st.SearchStrategy[int]], int]) -> Between:
    return lambda least, most: least if least == most else draw(_integers(least, most))


def pick(between: Between, choices: Sequence[_T]) -> _T:
    """Shrinks towards the first. Repeat a choice to make it likelier."""
    return choices[between(0, len(choices) - 1)]


def rarely(between: Between, one_in: int) -> bool:
    return between(1, one_in) == one_in
