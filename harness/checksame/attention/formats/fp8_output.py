"""An fp8 output: the kernel multiplies its result by `out_scale`, saturates it and rounds it to e4m3."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from checksame.attention.feature import Draw, Keeps, Mistake
from checksame.attention.format import OutputFormat
from checksame.attention.places import Shape
from checksame.basics.choices import pick
from checksame.basics.tensors import FP8, FP8_MAX
from checksame.errors import require


@dataclass(frozen=True)
class Fp8Output(OutputFormat):
    fp8_out: bool = False
    out_scale: float = 1.0

    name = "fp8_out"
    title = "out_scale"
    example: ClassVar = {"fp8_out": True, "out_scale": 20.0}
    kinds = ("paged",)
    keeps = frozenset({Keeps.ANY_BATCH, Keeps.ZERO_SCORES, Keeps.EQUAL_SCORES})
    data_keys = ("out_scale",)

    def check(self, shape: Shape) -> None:
        require(0 < self.out_scale < math.inf, f"out_scale must be positive and finite, not {self.out_scale}")

    def dtype(self, plain: torch.dtype) -> torch.dtype:
        return FP8

    @property
    def scale(self) -> float:
        return self.out_scale

    def store(self, out: Tensor, bound: Tensor) -> tuple[Tensor, Tensor]:
        """Scale and clamp the reference output. The scaled bound grows by half an e4m3 step, for rounding."""
        out, bound = (out * self.out_scale).clamp_(-FP8_MAX, FP8_MAX), bound * self.out_scale
        return out, bound + (2.0**-4 * (out.abs() + bound)).clamp_(min=2.0**-10)

    @classmethod
    def draw(cls, draw: Draw) -> "Fp8Output":
        return cls(True, pick(draw.between, [1.0, 0.7, 20.0, 500.0]))

    def mistakes(self, scale: float) -> Iterator[Mistake]:
        if self.out_scale != 1:
            yield Mistake("unscaled", "ignores out_scale", Fp8Output(True))
