"""An fp8 cache: K and V are stored in e4m3, and the real values are those times `k_scale` and `v_scale`."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch

from checksame.attention.feature import Draw, Keeps, Mistake
from checksame.attention.format import CacheFormat, Half
from checksame.attention.places import Shape
from checksame.basics.choices import pick
from checksame.basics.tensors import FP8
from checksame.errors import require

_SCALES = (1.0, 0.5, 0.5, 0.3, 0.3, 0.037, 2.5, 2.5)


@dataclass(frozen=True)
class Fp8Cache(CacheFormat):
    fp8_cache: bool = False
    k_scale: float = 1.0
    v_scale: float = 1.0

    name = "fp8_cache"
    title = "the cache's scales"
    example: ClassVar = {"fp8_cache": True, "k_scale": 0.3, "v_scale": 2.5}
    keeps = frozenset(Keeps)
    quantised = True
    data_keys = ("k_scale", "v_scale")

    def check(self, shape: Shape) -> None:
        for key, scale in (("k_scale", self.k_scale), ("v_scale", self.v_scale)):
            require(0 < scale < math.inf, f"{key} must be positive and finite, not {scale}")

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any], shape: Shape) -> Mapping[str, Any]:
        """Read the K and V scales from a kernel's arguments. A scale other than 1 switches the feature on.

        A kernel may also scale a 16-bit cache. The reference decodes any stored dtype alike.
        """
        scales = {key: float(arguments.get(key, 1)) for key in ("k_scale", "v_scale")}
        return {"fp8_cache": bool(arguments.get("fp8_cache")) or set(scales.values()) != {1}, **scales}

    def dtype(self, plain: torch.dtype) -> torch.dtype:
        return FP8

    def scale(self, half: Half) -> float:
        return self.k_scale if half == "k" else self.v_scale

    @classmethod
    def draw(cls, draw: Draw) -> "Fp8Cache":
        k_scale = pick(draw.between, _SCALES)
        return cls(
            True, k_scale, k_scale if draw.earlier.get("kind") == "mla" else pick(draw.between, _SCALES)
        )

    def simpler(self, shape: Shape) -> Iterator["Fp8Cache"]:
        plainer = (Fp8Cache(True), replace(self, k_scale=1.0), replace(self, v_scale=1.0))
        return (other for other in plainer if other != self)

    def mistakes(self, scale: float) -> Iterator[Mistake]:
        if self.k_scale != 1:
            yield Mistake("k-unscaled", "ignores k_scale", replace(self, k_scale=1.0))
        if self.v_scale != 1:
            yield Mistake("v-unscaled", "ignores v_scale", replace(self, v_scale=1.0))
