"""NVFP4: e2m1 codes, two to a byte, with an e4m3 scale for each 16 channels and one scale for the tensor."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from checksame.attention.feature import Draw, Mistake
from checksame.attention.format import Half
from checksame.attention.formats.codes import E2M1, E4M3, per_channel
from checksame.attention.formats.packed import PackedCache, Parts
from checksame.attention.places import Shape
from checksame.basics.choices import pick
from checksame.errors import require

_LEAST_NORMAL, _LEAST_SCALE = 2.0**-6, 2.0**-9  # of e4m3; the second is also the step between subnormals
_TENSOR_SCALES = (1.0, 0.5, 0.3, 0.3, 0.037, 2.5, 40.0)  # under the last, most groups' scales are subnormal


@dataclass(frozen=True)
class Nvfp4(PackedCache):
    k_scale: float = 1.0
    v_scale: float = 1.0

    name = "nvfp4"
    example: ClassVar = {"cache_format": name, "k_scale": 0.3, "v_scale": 25.0}
    kinds = ("paged",)
    data_keys = ("k_scale", "v_scale")
    group = 16

    @classmethod
    def suits(cls, shape: Shape) -> bool:
        return shape.head_dim % cls.group == shape.v_dim % cls.group == 0

    def check(self, shape: Shape) -> None:
        require(self.suits(shape), f"nvfp4 needs head dims that are multiples of {self.group}")
        for key, scale in (("k_scale", self.k_scale), ("v_scale", self.v_scale)):
            require(0 < scale < math.inf, f"{key} must be positive and finite, not {scale}")

    def scale(self, half: Half) -> float:
        return self.k_scale if half == "k" else self.v_scale

    def pack(self, values: Tensor) -> Parts:
        tight = E2M1.tightest_scales(values, self.group, _LEAST_SCALE)
        # A subnormal scale is rounded down, so that the largest code is used and packing again loses nothing.
        scales = E4M3.encode(
            tight.where(tight >= _LEAST_NORMAL, (tight / _LEAST_SCALE).floor() * _LEAST_SCALE)
        )
        return E2M1.quantise(values, E4M3.decode(scales)), scales

    def unpack(self, *parts: Tensor) -> Tensor:
        return E2M1.dequantise(parts[0], E4M3.decode(parts[1]))

    def rounding(self, values: Tensor) -> Tensor:
        """Bound each element's quantisation error.

        A scale that is rounded to e4m3 may be a sixteenth too large, and the largest scale may saturate.
        A subnormal one may be a whole step too small, or be raised to the least normal one.
        """
        tight = E2M1.tightest_scales(values, self.group, _LEAST_NORMAL)
        widest, dim = tight * (1 + 1 / 16), values.shape[-1]
        step = E2M1.rounding(values, widest).minimum(per_channel(widest, dim))
        clipped = per_channel(tight <= _LEAST_NORMAL, dim) * values.abs().clamp(
            max=E2M1.largest * _LEAST_SCALE
        )
        return step.maximum(clipped).maximum(values.abs() - E2M1.largest * E4M3.largest)

    @property
    def exact_in_16_bits(self) -> bool:
        return self.k_scale == self.v_scale == 1

    @classmethod
    def draw(cls, draw: Draw) -> "Nvfp4":
        return cls(cls.name, pick(draw.between, _TENSOR_SCALES), pick(draw.between, _TENSOR_SCALES))

    def simpler(self, shape: Shape) -> Iterator["Nvfp4"]:
        return (other for other in (replace(self, k_scale=1.0), replace(self, v_scale=1.0)) if other != self)

    def mistakes(self, scale: float) -> Iterator[Mistake]:
        yield self.with_scales(
            "ignored", f"ignores {self.title}", lambda s: torch.ones(s.shape, device=s.device).to(s.dtype)
        )
        yield from self.group_mistakes()
        yield self.with_scales(
            "subnormals-flushed",
            "takes subnormal scales as 0",
            lambda s: E4M3.encode((scales := E4M3.decode(s)) * (scales >= _LEAST_NORMAL)),
        )
        yield self.mistake(
            "nibbles-swapped",
            "takes a byte's high nibble for the even channel",
            lambda codes, scales: self.unpack((codes << 4) | (codes >> 4), scales),
        )
        if self.k_scale != 1:
            yield Mistake("k-unscaled", "ignores k_scale", replace(self, k_scale=1.0))
        if self.v_scale != 1:
            yield Mistake("v-unscaled", "ignores v_scale", replace(self, v_scale=1.0))
