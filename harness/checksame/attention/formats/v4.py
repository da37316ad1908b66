"""DeepSeek V4's token of 584 bytes: 448 e4m3 values, 64 bf16 RoPE values, and a scale byte for each 64.

A token's bytes are not contiguous. A page holds each token's 576 bytes of values, and then each token's
7 scale bytes with one of padding. A scale byte b means 2^(b - 127).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from checksame.attention.feature import Mistake
from checksame.attention.formats.codes import E4M3, next_power_of_two
from checksame.attention.formats.packed import PackedCache, Parts

_GROUPS, _BIAS, _LEAST_SCALE = 7, 127, 1e-4


@dataclass(frozen=True)
class V4(PackedCache):
    name = "fp8_v4"
    example: ClassVar = {"cache_format": name, "kind": "mla", "head_dim": 512}
    kinds = ("mla",)
    mla_dims = (512, 512)
    often_with = ("top_k",)
    group, scaled_channels = 64, 448
    page_multiple = 576  # as FlashMLA's callers pad it

    def pack(self, values: Tensor) -> Parts:
        latent, rope = values.tensor_split([self.scaled_channels], dim=-1)
        scales = next_power_of_two(E4M3.tightest_scales(latent, self.group, _LEAST_SCALE))
        exponents = torch.nn.functional.pad((scales.view(torch.int32) >> 23).to(torch.uint8), (0, 1))
        return E4M3.quantise(latent, scales), exponents, rope.bfloat16()

    def unpack(self, *parts: Tensor) -> Tensor:
        codes, exponents, rope = parts
        scales = (exponents[..., :_GROUPS].int() << 23).view(torch.float32)
        return torch.cat([E4M3.dequantise(codes, scales), rope.float()], dim=-1)

    def rounding(self, values: Tensor) -> Tensor:
        latent, rope = values.tensor_split([self.scaled_channels], dim=-1)
        widest = 2 * E4M3.tightest_scales(latent, self.group, _LEAST_SCALE)
        return torch.cat([E4M3.rounding(latent, widest), rope.abs() * 2.0**-8], dim=-1)

    def split_page(self, page: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
        slots, (codes, scales, rope) = page.shape[-2], sizes
        sections = page.flatten(-2).tensor_split([slots * (codes + rope)], dim=-1)
        values, exponents = sections[0].unflatten(-1, (slots, -1)), sections[1].unflatten(-1, (slots, scales))
        return values[..., :codes], exponents, values[..., codes:]

    @property
    def exact_in_16_bits(self) -> bool:
        return True

    def mistakes(self, scale: float) -> Iterator[Mistake]:
        yield self.with_scales("ignored", f"ignores {self.title}", lambda b: torch.full_like(b, _BIAS))
        yield self.with_scales("bias-128", "takes a scale byte b for 2^(b - 128)", lambda b: b - 1)
        yield self.with_scales("bias-126", "takes a scale byte b for 2^(b - 126)", lambda b: b + 1)
        yield from self.group_mistakes(_GROUPS)
        yield self.with_scales(
            "groups-of-128",
            "takes a scale to cover 128 channels, not 64",
            lambda b: b.repeat_interleave(2, dim=-1)[..., : b.shape[-1]],
        )
