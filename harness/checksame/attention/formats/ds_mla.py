"""DeepSeek V3.2's token of 656 bytes: 512 e4m3 values, a float32 scale for each 128, 64 bf16 RoPE values."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from checksame.attention.feature import Draw, Mistake
from checksame.attention.formats.codes import E4M3, next_power_of_two
from checksame.attention.formats.packed import PackedCache, Parts
from checksame.attention.places import Shape
from checksame.basics.choices import rarely

_LEAST_SCALE = 1e-4


@dataclass(frozen=True)
class DsMla(PackedCache):
    pow2_scales: bool = False  # the scales are powers of two, as FlashMLA's own writer makes them

    name = "fp8_ds_mla"
    example: ClassVar = {"cache_format": name, "kind": "mla"}
    kinds = ("mla",)
    mla_dims = (576, 512)
    data_keys = ("pow2_scales",)
    often_with = ("top_k",)
    group, scaled_channels = 128, 512

    def pack(self, values: Tensor) -> Parts:
        latent, rope = values.tensor_split([self.scaled_channels], dim=-1)
        scales = E4M3.tightest_scales(latent, self.group, _LEAST_SCALE)
        scales = next_power_of_two(scales) if self.pow2_scales else scales
        return E4M3.quantise(latent, scales), scales, rope.bfloat16()

    def unpack(self, *parts: Tensor) -> Tensor:
        codes, scales, rope = parts
        return torch.cat([E4M3.dequantise(codes, scales), rope.float()], dim=-1)

    def rounding(self, values: Tensor) -> Tensor:
        latent, rope = values.tensor_split([self.scaled_channels], dim=-1)
        widest = 2 * E4M3.tightest_scales(latent, self.group, _LEAST_SCALE)
        return torch.cat([E4M3.rounding(latent, widest), rope.abs() * 2.0**-8], dim=-1)

    @property
    def exact_in_16_bits(self) -> bool:
        return self.pow2_scales

    @classmethod
    def draw(cls, draw: Draw) -> "DsMla":
        return cls(cls.name, rarely(draw.between, 3))

    def simpler(self, shape: Shape) -> Iterator["DsMla"]:
        return iter(() if self.pow2_scales else (replace(self, pow2_scales=True),))

    def mistakes(self, scale: float) -> Iterator[Mistake]:
        yield from self.float_scale_mistakes()
        yield from self.group_mistakes()
        yield self.mistake(
            "rope-scaled",
            "applies the last scale to the RoPE values too",
            lambda codes, scales, rope: self.unpack(codes, scales, rope * scales[..., -1:]),
        )
        yield self.mistake(
            "rope-as-fp16",
            "reads the bf16 RoPE values as fp16",
            lambda codes, scales, rope: self.unpack(codes, scales, rope.view(torch.float16)),
        )
