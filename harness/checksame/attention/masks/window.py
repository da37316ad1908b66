"""A sliding window: a query sees at most `window_left` keys before its own position."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from checksame.attention.feature import Draw, Mistake
from checksame.attention.mask import Mask
from checksame.attention.places import Places, Rows, Shape
from checksame.basics.choices import below, draw_length, pick
from checksame.basics.tensors import INT32_MAX
from checksame.errors import require


@dataclass(frozen=True)
class Window(Mask):
    window_left: int = -1

    name = "window"
    title = "the window"
    example: ClassVar = {"window_left": 5}
    telling_values = ("level",)  # a mask that is only a very negative score
    is_interval = True
    frees_pages = True

    def check(self, shape: Shape) -> None:
        width = self.window_left
        require(0 <= width <= INT32_MAX, f"window_left must be -1 to 2^31 - 1, not {width}")

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any], shape: Shape) -> Mapping[str, Any]:
        return {"window_left": min(max(int(arguments["window_left"]), -1), INT32_MAX)}

    def visible(self, places: Places) -> Tensor:
        return places.age <= self.window_left

    def key_range(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        return rows.query - self.window_left, rows.keys

    @classmethod
    def draw(cls, draw: Draw) -> "Window":
        """Put the window's width or its first key on an edge, or let it just cover all keys."""
        between, size = draw.between, draw.page_size
        keys = max(1, draw.keys)
        context = max(1, keys - draw.queries)
        way = pick(between, ("width", "width", "narrow", "narrow", "start", "start", "page", "page", "all"))
        if way == "page":  # the first row's window begins with a page, or with the slot beside that
            first = size * between(1, max(1, context // size)) + pick(between, (0, 0, 0, 1, -1))
            return cls(max(0, context - first))
        if way == "start":
            return cls(context - draw_length(between, context, size))
        if way == "all":
            return cls(max(0, keys - between(0, 2)))
        return cls(
            draw_length(between, keys // (2 if way == "width" else 8) + 1, size) - pick(between, (1, 0))
        )

    @property
    def reach(self) -> int:
        return self.window_left + 1

    def simpler(self, shape: Shape) -> Iterator["Window"]:
        return map(Window, below(self.window_left, 0))

    def mistakes(self, scale: float) -> Iterator[Mistake]:
        yield from super().mistakes(scale)
        width = self.window_left
        for name, used in (("one-too-wide", width + 1), ("one-too-narrow", width - 1)):
            if used >= 0:
                yield Mistake(name, f"used window_left {used}, not {width}", Window(used))
        yield self.mistake(
            "from-last-row",
            "starts every row's window where the last row's starts",
            lambda at: at.key >= at.keys - 1 - width,
        )
        yield self.mistake(
            "from-first-row",
            "starts every row's window where the first row's starts",
            lambda at: at.key >= at.keys - at.queries - width,
        )
