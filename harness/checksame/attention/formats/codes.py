"""The number formats of quantised caches, and the rules by which a writer chooses a group's scale.

Every function gives the same bits on a CPU and a GPU.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from checksame.basics.tensors import FP8, FP8_MAX, narrow_to

_QUOTIENT_ROUNDOFF = 2.0**-8  # a writer may divide by the scale in bf16


@dataclass(frozen=True)
class Codes:
    """A grid of numbers, to which values are rounded after they are divided by their scale."""

    largest: float
    encode: Callable[[Tensor], Tensor]  # float32 to the stored tensor, rounding to nearest and saturating
    decode: Callable[[Tensor], Tensor]  # and back to float32
    half_step: Callable[[Tensor], Tensor]  # the largest error of rounding a number of this magnitude

    def quantise(self, values: Tensor, scales: Tensor) -> Tensor:
        """Encode values [..., dim], whose channels form as many equal groups as there are scales."""
        return self.encode(values / per_channel(scales, values.shape[-1]))

    def dequantise(self, codes: Tensor, scales: Tensor) -> Tensor:
        numbers = self.decode(codes)
        return numbers * per_channel(scales, numbers.shape[-1])

    def tightest_scales(self, values: Tensor, group: int, least: float) -> Tensor:
        """Return amax / largest for each `group` channels. 16 significant bits keep code * scale exact."""
        amax = values.abs().unflatten(-1, (-1, group)).amax(-1)
        return _with_bits((amax * (1 / self.largest)).clamp(min=least), add=0x80, keep=-0x100)

    def rounding(self, values: Tensor, scales: Tensor) -> Tensor:
        """Bound the error of quantising with any scales from the tightest up to these."""
        wide = per_channel(scales, values.shape[-1])
        return self.half_step(values.abs() / wide) * wide + values.abs() * _QUOTIENT_ROUNDOFF


def per_channel(scales: Tensor, dim: int) -> Tensor:
    return scales.repeat_interleave(dim // scales.shape[-1], dim=-1)


def next_power_of_two(scales: Tensor) -> Tensor:
    return _with_bits(scales, add=0x7FFFFF, keep=-0x800000)


def _with_bits(numbers: Tensor, add: int, keep: int) -> Tensor:
    return ((numbers.view(torch.int32) + add) & keep).view(torch.float32)


def e4m3_to_float(codes: Tensor) -> Tensor:
    return codes.half().float()


def _encode_e2m1(numbers: Tensor) -> Tensor:
    """Pack two codes into a byte, the even channel in the low nibble."""
    size = numbers.abs().nan_to_num(6)
    code = torch.where(size < 2, size * 2, torch.where(size < 4, size + 2, size / 2 + 4)).round().clamp(max=7)
    nibbles = code.to(torch.uint8) | (numbers.signbit().to(torch.uint8) << 3)
    return nibbles[..., ::2] | (nibbles[..., 1::2] << 4)


def _decode_e2m1(pairs: Tensor) -> Tensor:
    nibbles = torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2)
    code = (nibbles & 7).float()
    size = torch.where(code < 4, code / 2, torch.where(code < 6, code - 2, code * 2 - 8))
    return size.where(nibbles < 8, -size)


E4M3 = Codes(FP8_MAX, lambda x: narrow_to(x, FP8), e4m3_to_float, lambda x: (x / 16).clamp(min=2.0**-10))
INT8 = Codes(
    127.0,
    lambda x: x.round().clamp(-127, 127).to(torch.int8),
    Tensor.float,
    lambda x: torch.full_like(x, 0.5),
)
E2M1 = Codes(6.0, _encode_e2m1, _decode_e2m1, lambda x: (x / 4).clamp(min=0.25))
