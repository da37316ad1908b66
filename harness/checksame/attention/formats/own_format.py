"""A user's own cache format: an object with `pack` and `unpack`, given as `own_format=` in a contract."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor

from checksame.attention.feature import Mistake
from checksame.attention.formats.packed import PackedCache, Parts
from checksame.attention.user_mod import UserMod
from checksame.errors import CaseError, ChecksameError


class Int4WithOffset:
    """An example: each value is code * scale + offset, with 4-bit codes that take a byte each."""

    @staticmethod
    def pack(values: Tensor) -> Parts:
        # Powers of two, and offsets on their grid, keep every step exact.
        scale = (values.abs().amax(-1, keepdim=True).clamp(min=1e-3) / 7).log2().ceil().exp2()
        return ((values / scale).round() + 8).to(torch.uint8), scale, -8 * scale

    @staticmethod
    def unpack(codes: Tensor, scale: Tensor, offset: Tensor) -> Tensor:
        return codes * scale + offset


@dataclass(frozen=True)
class OwnFormat(PackedCache):
    cache_format: str = field(default="", kw_only=True)
    own_format: str = ""  # a UserMod once the object is known

    name = "own_format"
    example: ClassVar = {"own_format": Int4WithOffset}
    from_backend = True

    @classmethod
    def is_on(cls, keys: Mapping[str, Any]) -> bool:
        return bool(keys.get("own_format"))

    @classmethod
    def convert(cls, key: str, value: Any) -> str:
        if isinstance(value, str):
            return value
        if not all(callable(getattr(value, method, None)) for method in ("pack", "unpack")):
            raise CaseError(f"own_format must have the methods pack and unpack; {value!r} has not")
        named = UserMod(getattr(value, "__name__", type(value).__name__))
        named.function = value
        return named

    @classmethod
    def unused(cls) -> Mapping[str, Any]:
        return {"own_format": None}

    def _call(self, method: str, *arguments: Tensor) -> Any:
        if not isinstance(self.own_format, UserMod):
            raise ChecksameError(
                f"the case names the format {self.own_format}; run it on the backend that has it"
            )
        try:
            return getattr(self.own_format.function, method)(*(x.clone() for x in arguments))
        except Exception as error:
            reason = " ".join(str(error).split())
            raise ChecksameError(
                f"{self.own_format}.{method} raised {type(error).__name__}: {reason:.300}"
            ) from error

    def blank_parts(self, dim: int) -> Parts:
        """Return one token's parts, for their widths and dtypes.

        A process without the backend cannot call `pack`, so it estimates sizes as if nothing were quantised.
        """
        known = isinstance(self.own_format, UserMod)
        return tuple(part[0] for part in self.pack(torch.ones(1, dim))) if known else (torch.zeros(dim),)

    def pack(self, values: Tensor) -> Parts:
        parts = self._call("pack", values)
        parts = (parts,) if isinstance(parts, Tensor) else parts
        fits = isinstance(parts, tuple | list) and all(isinstance(part, Tensor) for part in parts)
        if not (
            fits and parts and all(p.ndim == values.ndim and p.shape[:-1] == values.shape[:-1] for p in parts)
        ):
            raise ChecksameError(
                f"{self.own_format}.pack must turn values [..., dim] into tensors [..., width]"
            )
        return tuple(parts)

    def unpack(self, *parts: Tensor) -> Tensor:
        values = self._call("unpack", *parts)
        if not (isinstance(values, Tensor) and values.shape[:-1] == parts[0].shape[:-1]):
            raise ChecksameError(f"{self.own_format}.unpack must return one tensor [..., dim]")
        return values.float()

    def encode(self, values: Tensor, half: Any, plain: torch.dtype) -> Tensor:
        """Repeat packing until it loses nothing more, which a scale that is not exact may need."""
        for _ in range(8):
            values, before = self.repacked(values), values
            if values.shape != before.shape:
                raise ChecksameError(
                    f"{self.own_format} packs {before.shape[-1]} channels and unpacks {values.shape[-1]}"
                )
            if not values.isfinite().all():
                raise ChecksameError(
                    f"{self.own_format} unpacks NaN or infinity from finite values; all zeros too?"
                )
            # A float32 scale may move by an ulp on each round, which is far below the bound.
            if ((values - before).abs() <= 2.0**-20 * before.abs().amax(-1, keepdim=True)).all():
                return values
        raise ChecksameError(
            f"{self.own_format} keeps changing values that it has packed and unpacked before"
        )

    def rounding(self, values: Tensor) -> Tensor:
        """Allow a writer twice the largest error that `pack` itself makes in the token."""
        own = (self.repacked(values) - values).abs().amax(-1, keepdim=True)
        return (2 * own).expand_as(values)

    def mistakes(self, scale: float) -> Iterator[Mistake]:
        def without_scales(codes: Tensor, *others: Tensor) -> Tensor:
            ones = [torch.ones(x.shape, device=x.device).to(x.dtype) for x in others[:1]]
            return self.unpack(codes, *ones, *others[1:])

        yield self.mistake("ignored", f"ignores {self.title}", without_scales)
