"""Lets Hypothesis make the choices of `basics.choices`."""

from collections.abc import Callable
from functools import lru_cache

from hypothesis import strategies as st

from checksame.basics.choices import Between


@lru_cache(maxsize=4096)
def _integers(least: int, most: int) -> st.SearchStrategy[int]:
    """Return a cached strategy, since building one costs more than drawing from it."""
    return st.integers(least, most)


def drawing(draw: Callable[[st.SearchStrategy[int]], int]) -> Between:
    return lambda least, most: least if least == most else draw(_integers(least, most))
