"""Random choices, each reduced to a whole number in a range whose least value is the plainest.

Hypothesis can then make and shrink the choices, and so can a seeded generator.
"""

import random
from collections.abc import Callable, Sequence
from typing import TypeVar

_T = TypeVar("_T")
Between = Callable[[int, int], int]  # both ends included, as in random.randint

_TILES = (16, 32, 64, 64, 128, 128, 256, 512, 1024, 2048, 4096)
_BESIDE = (0, 0, 1, 1, -1)


def seeded(*words: object) -> Between:
    """Return a source of choices that depends only on `words`, in every version of Python."""
    uniform = random.Random(repr(words)).random
    return lambda least, most: least + int(uniform() * (most - least + 1))


def pick(between: Between, choices: Sequence[_T]) -> _T:
    """Choose one item. Shrinking moves towards the first; repeat an item to make it likelier."""
    return choices[between(0, len(choices) - 1)]


def rarely(between: Between, one_in: int) -> bool:
    return between(1, one_in) == one_in


def draw_length(between: Between, most: int, page_size: int = 16) -> int:
    """Choose a length from 1 to `most`: often tiny, or on or beside the edge of a page or a tile."""
    way = pick(between, ("any", "any", "tiny", "long", "long", "page", "page", "tile", "tile", "power"))
    if way in ("any", "tiny") or most <= 2:
        return between(1, min(most, 3) if way == "tiny" else most)
    if way == "long":
        return between(most // 2, most)
    if way == "power":
        edge = 1 << max(0, most.bit_length() - pick(between, (1, 1, 2)))
    else:
        unit = page_size if way == "page" else pick(between, [t for t in _TILES if t <= most] or [4])
        edge = unit * between(1, max(1, most // unit))
    length = edge + pick(between, _BESIDE)
    return length if 1 <= length <= most else between(1, most)


def below(number: int, least: int) -> list[int]:
    """List smaller numbers to try when shrinking: `least` first, then ever closer to `number`."""
    distance = number - least
    return [number - (distance >> shift) for shift in range(max(0, distance).bit_length())]
