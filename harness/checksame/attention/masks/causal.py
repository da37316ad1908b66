"""The causal mask: a query sees the keys up to its own position."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from checksame.attention.feature import Keeps, Mistake
from checksame.attention.mask import MASK_KEEPS, Mask, Stage
from checksame.attention.places import Places, Rows, Shape


@dataclass(frozen=True)
class Causal(Mask):
    causal: bool = False

    name = "causal"
    title = "the causal mask"
    example: ClassVar = {"causal": True}
    keeps = MASK_KEEPS | {Keeps.SPLIT_KEYS, Keeps.LONG_SUMS}
    in_mla = True
    is_interval = True

    @property
    def stage(self) -> Stage:
        return Stage.CAUSAL

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any], shape: Shape) -> Mapping[str, Any]:
        return {"causal": bool(arguments["causal"])}

    def visible(self, places: Places) -> Tensor:
        return places.query >= places.key

    def key_range(self, rows: Rows) -> tuple[int, np.ndarray]:
        return 0, rows.query + 1

    def mistakes(self, scale: float) -> Iterator[Mistake]:
        yield from super().mistakes(scale)
        yield self.mistake("one-key-late", "lets each row see one key past its own", lambda at: at.age >= -1)
