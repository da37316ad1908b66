"""Chunked local attention, as in Llama 4: a query sees only its own chunk of `chunk_size` keys."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np
from torch import Tensor

from checksame.attention.feature import Draw, Mistake
from checksame.attention.mask import PATTERN, Mask
from checksame.attention.places import Places, Rows, Shape
from checksame.basics.choices import below, draw_length, pick
from checksame.basics.tensors import INT32_MAX
from checksame.errors import require


@dataclass(frozen=True)
class Chunked(Mask):
    chunk_size: int = 0

    name = "chunked"
    title = "chunk_size"
    example: ClassVar = {"chunk_size": 7}
    needs_causal = True
    family = PATTERN
    is_interval = True

    def check(self, shape: Shape) -> None:
        size = self.chunk_size
        require(0 < size <= INT32_MAX, f"chunk_size must be 1 to 2^31 - 1, or 0 for none, not {size}")

    def visible(self, places: Places) -> Tensor:
        return places.key // self.chunk_size == places.query // self.chunk_size

    def key_range(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        first = rows.query // self.chunk_size * self.chunk_size
        return first, first + self.chunk_size

    @classmethod
    def draw(cls, draw: Draw) -> "Chunked":
        """Draw small or large chunks, or put the first border among the longest request's queries."""
        between, keys = draw.between, max(1, draw.keys)
        if parts := pick(between, (1, 2, 8, 0, 0)):
            return cls(draw_length(between, keys // parts + 1, draw.page_size))
        return cls(max(1, keys - between(1, max(1, draw.queries))))

    @property
    def reach(self) -> int:
        return self.chunk_size

    def simpler(self, shape: Shape) -> Iterator["Chunked"]:
        return map(Chunked, below(self.chunk_size, 1))

    def mistakes(self, scale: float) -> Iterator[Mistake]:
        yield from super().mistakes(scale)
        size = self.chunk_size
        starts: list[tuple[str, str, Callable[[Places], Tensor]]] = [
            ("as-window", "chunk_size keys back, as a sliding window", lambda at: at.query - size + 1),
            ("from-first-row", "where the first row's starts", lambda at: (at.query - at.row) // size * size),
            ("from-last-row", "where the last row's starts", lambda at: (at.keys - 1) // size * size),
            ("from-row", "by its row, not its position", lambda at: at.row // size * size),
            ("starts-early", "one key early", lambda at: at.query // size * size - 1),
            ("starts-late", "one key late", lambda at: at.query // size * size + 1),
        ]
        for name, where, start in starts:
            yield self.mistake(name, f"starts each query's chunk {where}", partial(_from, start))


def _from(start: Callable[[Places], Tensor], places: Places) -> Tensor:
    return places.key >= start(places)
