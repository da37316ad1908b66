"""The base classes of formats. Each base is itself the plain format: values in the case's dtype, unscaled."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor

from checksame.attention.feature import Feature
from checksame.basics.tensors import FP8, bits, narrow_to, widen

Half = Literal["k", "v"]


@dataclass(frozen=True)
class CacheFormat(Feature):
    """How the cache stores K and V. The stored values are the exact inputs of the reference."""

    family = "cache format"
    quantised: ClassVar[bool] = False  # it holds codes of 8 bits or fewer, with scales
    integer_codes: ClassVar[bool] = False  # which no product in fp8 can take

    def dtype(self, plain: torch.dtype) -> torch.dtype:
        return plain

    def token_bytes(self, dim: int, plain: torch.dtype) -> int:
        """Return the bytes that the cache stores for `dim` channels of one token and head."""
        return dim * self.dtype(plain).itemsize

    def scale_group(self, dim: int) -> int:
        """Return how many channels share a scale that the token itself holds, or 0 if it holds none."""
        return 0

    def of_another_layer(self, stored: Tensor) -> Tensor:
        """Return stored values that all differ from these: their negatives."""
        return (bits(stored) ^ 0x80).view(FP8) if stored.dtype == FP8 else -stored

    @property
    def roundings(self) -> int:
        """How often a kernel may round a value of V to the dtype when it applies the scales."""
        return int(self.quantised)

    def product_error(self, q: Tensor, k: Tensor, u: float) -> Tensor | None:
        """Bound the error of each q . k (bhmgn) from dequantising K, given the unit roundoff."""
        return None

    def weight_factors(self, v: Tensor) -> Tensor | None:
        """Return V's scales [..., keys], if a kernel may apply them to the weights before rounding those."""
        return None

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
class QueryFormat(Feature):
    """How a kernel is given q. The harness holds the stored values in the case's dtype, which is wider."""

    family = "query format"

    def dtype(self, plain: torch.dtype) -> torch.dtype:
        return plain

    @property
    def scale(self) -> float:
        """The factor from a stored value to the real one."""
        return 1.0

    def encode(self, values: Tensor, plain: torch.dtype) -> Tensor:
        """Round real float32 values to what the kernel is given."""
        stored = narrow_to(values if self.scale == 1 else values * (1 / self.scale), self.dtype(plain))
        return stored.to(plain)

    def decode(self, stored: Tensor) -> Tensor:
        """Return the real values in float64."""
        return widen(stored) if self.scale == 1 else widen(stored) * self.scale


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
        """Convert the reference output and its error bound to the scale in which the kernel writes.

        For fp8, the output is scaled and clamped but not rounded; the bound grows to cover the rounding.
        """
        return out, bound
