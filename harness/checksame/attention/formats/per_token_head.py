"""e4m3 or int8 codes, with one float32 scale for each token, KV head, and K or V."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from checksame.attention.feature import Mistake
from checksame.attention.formats.codes import E4M3, INT8, Codes
from checksame.attention.formats.packed import PackedCache, Parts

_LEAST_SCALE = 1e-6
_SLACK = 1.02  # a writer may compute its scale approximately, or in 16 bits


@dataclass(frozen=True)
class _PerTokenHead(PackedCache):
    codes: ClassVar[Codes]
    kinds = ("paged",)

    def _scales(self, values: Tensor) -> Tensor:
        return self.codes.tightest_scales(values, values.shape[-1], _LEAST_SCALE)

    def pack(self, values: Tensor) -> Parts:
        scales = self._scales(values)
        return self.codes.quantise(values, scales), scales

    def unpack(self, *parts: Tensor) -> Tensor:
        return self.codes.dequantise(*parts)

    def rounding(self, values: Tensor) -> Tensor:
        return self.codes.rounding(values, self._scales(values) * _SLACK)

    def weight_factors(self, v: Tensor) -> Tensor:
        return self._scales(v.float())[..., 0].double()

    def mistakes(self, scale: float) -> Iterator[Mistake]:
        yield from self.float_scale_mistakes()
        for half in "kv":
            yield self.with_scales(f"{half}-unscaled", f"ignores {half}_scales", torch.ones_like, half)


@dataclass(frozen=True)
class Fp8PerTokenHead(_PerTokenHead):
    name = "fp8_per_token_head"
    example: ClassVar = {"cache_format": name}
    codes = E4M3


@dataclass(frozen=True)
class Int8PerTokenHead(_PerTokenHead):
    name = "int8_per_token_head"
    example: ClassVar = {"cache_format": name}
    codes = INT8
    integer_codes = True

    def mistakes(self, scale: float) -> Iterator[Mistake]:
        yield from super().mistakes(scale)
        yield self.mistake(
            "unsigned",
            "reads the codes as unsigned",
            lambda codes, scales: self.unpack(codes.view(torch.uint8), scales),
        )
