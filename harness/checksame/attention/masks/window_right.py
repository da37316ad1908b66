"""The right side of a two-sided window: a query sees at most `window_right` keys after its own position."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from checksame.attention.feature import Draw, Mistake
from checksame.attention.mask import Mask
from checksame.attention.places import Places, Rows, Shape
from checksame.basics.choices import below, draw_length, pick, rarely
from checksame.basics.tensors import INT32_MAX
from checksame.errors import require


@dataclass(frozen=True)
class WindowRight(Mask):
    window_right: int = -1

    name = "window_right"
    title = "window_right"
    example: ClassVar = {"window_right": 3, "causal": False}
    needs_causal = False
    often_with = ("window",)
    is_interval = True

    def check(self, shape: Shape) -> None:
        width = self.window_right
        require(0 <= width <= INT32_MAX, f"window_right must be -1 to 2^31 - 1, not {width}")

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any], shape: Shape) -> Mapping[str, Any]:
        """Read `window_right` from a kernel's arguments. As in flash-attn, a causal call ignores it."""
        return {} if shape.causal else {"window_right": max(int(arguments["window_right"]), -1)}

    def visible(self, places: Places) -> Tensor:
        return places.age >= -self.window_right

    def key_range(self, rows: Rows) -> tuple[int, np.ndarray]:
        return 0, rows.query + self.window_right + 1

    @classmethod
    def draw(cls, draw: Draw) -> "WindowRight":
        """Draw a right window: as wide as the left one, or at most as wide as the number of queries.

        Only the new tokens lie to a query's right, so a wider window would hide no key.
        """
        left = draw.earlier.get("window_left", -1)
        if left >= 0 and not rarely(draw.between, 3):  # symmetric, as in encoder models
            return cls(left)
        widest = max(1, draw.queries // pick(draw.between, (1, 2, 2, 8)))
        return cls(draw_length(draw.between, widest, draw.page_size) - pick(draw.between, (1, 0)))

    @property
    def query_reach(self) -> int:
        return self.window_right + 1

    def simpler(self, shape: Shape) -> Iterator["WindowRight"]:
        return map(WindowRight, below(self.window_right, 0))

    def mistakes(self, scale: float) -> Iterator[Mistake]:
        yield from super().mistakes(scale)
        width = self.window_right
        for name, used in (("one-too-wide", width + 1), ("one-too-narrow", width - 1), ("causal", 0)):
            if used not in (-1, width):
                yield Mistake(name, f"used window_right {used}, not {width}", WindowRight(used))
        yield self.misreading("from-row", "ends each window by the row, not its position", Places.top_left)
        yield self.misreading(
            "from-first-row",
            "ends every row's window where the first row's ends",
            lambda at: at.shifted(-at.row),
        )
