"""Lets Hypothesis make the choices of `basics.choices`, and collects its examples for a campaign."""

from collections.abc import Callable
from typing import TypeVar

import hypothesis
from hypothesis import strategies as st

from checksame.basics.choices import Between

_T = TypeVar("_T")
_BASE = 64
_DIGITS = [st.integers(0, most) for most in range(_BASE)]  # building one costs more than drawing from it

# After ten examples, Hypothesis follows each new one with several near copies, which cover ground slowly.
MOST_IN_A_ROUND = 8  # examples from one run of Hypothesis


def drawing(draw: Callable[[st.SearchStrategy[int]], int]) -> Between:
    """Return a source of choices that draws from Hypothesis.

    A wide range is drawn digit by digit. Hypothesis would otherwise favour small numbers, and constants from
    whichever modules are imported, so that a seed would not repeat.
    """

    def between(least: int, most: int) -> int:
        while (size := most - least + 1) > _BASE:
            part = draw(_DIGITS[-1])
            least, most = least + size * part // _BASE, least + size * (part + 1) // _BASE - 1
        return least if least == most else least + draw(_DIGITS[most - least])

    return between


def examples_of(strategy: st.SearchStrategy[_T], count: int, seed: int) -> list[_T]:
    """Return `count` examples of a strategy.

    Hypothesis always starts with the simplest example, so one more is drawn and that first one is dropped.
    """
    drawn: list[_T] = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count + 1,
        derandomize=False,
        database=None,
        deadline=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
    )
    @hypothesis.given(strategy)
    def collect(example: _T) -> None:
        drawn.append(example)

    collect()
    return drawn[1:]
