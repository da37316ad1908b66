"""The base classes of formats. Each base is itself the plain format: values in the case's dtype, unscaled."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor

from checksame.attention.feature import Feature
from checksame.basics.tensors import narrow_to, widen

Half = Literal["k", "v"]


@dataclass(frozen=True)
class CacheFormat(Feature):
    """How the cache stores K and V. The stored values are the exact inputs of the reference."""

    family = "cache format"
    quantised: ClassVar[bool] = False  # applying V's scale costs the kernel one more rounding

    def dtype(self, plain: torch.dtype) -> torch.dtype:
        return plain

    def scale(self, half: Half) -> float:
        """Return the factor from a stored value to the real one."""
        return 1.0

    def encode(self, values: Tensor, half: Half, plain: torch.dtype) -> Tensor:
        """Round real float32 values to what the cache stores."""
        scale = self.scale(half)
        return narrow_to(values if scale == 1 else values * (1 / scale), self.dtype(plain))

    def decode(self, stored: Tensor, half: Half) -> Tensor:
        """Return the real values in float64."""
        scale = self.scale(half)
        return widen(stored) if scale == 1 else widen(stored) * scale


@dataclass(frozen=True)
class OutputFormat(Feature):
    """How the kernel stores its output."""

    family = "output format"

    def dtype(self, plain: torch.dtype) -> torch.dtype:
        return plain

    @property
    def scale(self) -> float:
        """The factor from the real output to the stored one."""
        return 1.0

    def store(self, out: Tensor, bound: Tensor) -> tuple[Tensor, Tensor]:
        """Return the stored output before its last rounding, and its bound, given the real ones."""
        return out, bound
