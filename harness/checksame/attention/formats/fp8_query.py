"""fp8 queries: q is e4m3, and the real values are those times `q_scale`. The output has the case's dtype."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from checksame.attention.feature import Draw, Keeps, Mistake
from checksame.attention.format import QueryFormat
from checksame.attention.places import Shape
from checksame.basics.choices import pick
from checksame.basics.tensors import FP8
from checksame.errors import require


@dataclass(frozen=True)
class Fp8Query(QueryFormat):
    fp8_query: bool = False
    q_scale: float = 1.0

    name = "fp8_query"
    title = "q_scale"
    example: ClassVar = {"fp8_query": True, "q_scale": 0.3, "fp8_cache": True, "k_scale": 0.7}
    keeps = frozenset(Keeps)
    excludes = ("rope",)
    drawn_with = ("fp8_cache",)
    data_keys = ("q_scale",)
    in_mla = True
    in_serving = False

    def check(self, shape: Shape) -> None:
        require(0 < self.q_scale < math.inf, f"q_scale must be positive and finite, not {self.q_scale}")

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any], shape: Shape) -> Mapping[str, Any]:
        scale = float(arguments.get("q_scale", 1))
        return {"fp8_query": bool(arguments.get("fp8_query")) or scale != 1, "q_scale": scale}

    def dtype(self, plain: torch.dtype) -> torch.dtype:
        return FP8

    @property
    def scale(self) -> float:
        return self.q_scale

    @classmethod
    def draw(cls, draw: Draw) -> "Fp8Query":
        return cls(True, pick(draw.between, (1.0, 0.5, 0.7, 0.7, 0.043, 1.9, 1.9)))

    def simpler(self, shape: Shape) -> Iterator["Fp8Query"]:
        return iter((Fp8Query(True),) if self.q_scale != 1 else ())

    def mistakes(self, scale: float) -> Iterator[Mistake]:
        if (given := self.q_scale) != 1:
            yield Mistake("ignored", "ignores q_scale", Fp8Query(True))
            yield Mistake("scale-twice", "applies q_scale twice", Fp8Query(True, given**2))
            yield Mistake("scale-inverted", "divides by q_scale", Fp8Query(True, 1 / given))
