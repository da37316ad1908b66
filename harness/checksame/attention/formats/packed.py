"""The base class of packed caches, whose tokens hold codes together with scales of their own.

The harness's logical K and V are float32 values that the format holds exactly. `pack` turns them into the
parts that the cache stores, and `unpack` turns any parts back.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import accumulate
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from checksame.attention.feature import Draw, Keeps, Mistake
from checksame.attention.format import CacheFormat, Half
from checksame.attention.formats.codes import next_power_of_two
from checksame.attention.score_mod import dots

Parts = tuple[Tensor, ...]  # each [..., width]: the codes, then the scales, then any others
Unpack = Callable[..., Tensor]


@dataclass(frozen=True)
class PackedCache(CacheFormat):
    cache_format: str = ""
    # Set only by `mistakes`: a faulty kernel's way to unpack, and where it uses it: "k", "v" or "kv".
    misread: tuple[Unpack, str] | None = field(default=None, kw_only=True, repr=False)

    title = "the cache's scales"
    keeps = frozenset(Keeps)
    excludes = ("rope",)
    in_mla = True
    in_serving = False
    quantised = True
    group: ClassVar[int] = 0  # channels that share a scale; 0 for a whole head
    scaled_channels: ClassVar[int | None] = None  # the first so many; the others are stored as they are
    page_multiple: ClassVar[int] = 16  # bytes; MLA's pages are padded to this

    @classmethod
    def is_on(cls, keys: Mapping[str, Any]) -> bool:
        return keys.get("cache_format") == cls.name

    @classmethod
    def draw(cls, draw: Draw) -> Self:
        return cls(cls.name)

    # What a format defines

    def pack(self, values: Tensor) -> Parts:
        """Quantise float32 values [..., dim]. Packing what `unpack` returned must lose nothing."""
        raise NotImplementedError

    def unpack(self, *parts: Tensor) -> Tensor:
        """Return the float32 values [..., dim] that the parts stand for."""
        raise NotImplementedError

    def rounding(self, values: Tensor) -> Tensor:
        """Bound each element's error after a right cache writer has stored it, whatever scale it chose."""
        raise NotImplementedError

    def split_page(self, page: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
        """Divide MLA's pages of bytes [..., slots, sum(sizes)] into each part's bytes [..., slots, size]."""
        return [page[..., end - size : end] for size, end in zip(sizes, accumulate(sizes), strict=True)]

    @property
    def exact_in_16_bits(self) -> bool:
        """Whether code * scale is exact in the dtype, so that a kernel that forms it rounds nothing."""
        return False

    # What follows from that

    def dtype(self, plain: torch.dtype) -> torch.dtype:
        return torch.float32

    def blank_parts(self, dim: int) -> Parts:
        """Return one token's parts, for their widths and dtypes."""
        return self.pack(torch.zeros(dim)) if self.from_backend else _blank_parts(self, dim)

    def scale_group(self, dim: int) -> int:
        return self.group or dim

    def of_another_layer(self, stored: Tensor) -> Tensor:
        """Return the values negated and halved, so that the stored scales change too."""
        return self.repacked(stored * -0.5)

    def repacked(self, values: Tensor) -> Tensor:
        """Round values to what the format holds."""
        return self.unpack(*self.pack(values.float()))

    def token_bytes(self, dim: int, plain: torch.dtype) -> int:
        return sum(part.nbytes for part in self.blank_parts(dim))

    def encode(self, values: Tensor, half: Half, plain: torch.dtype) -> Tensor:
        return self.repacked(super().encode(values, half, plain))

    def decode(self, stored: Tensor, half: Half) -> Tensor:
        if self.misread and half in self.misread[1]:
            dim = stored.shape[-1]  # MLA's V is the first part of a token
            whole = torch.nn.functional.pad(
                stored.float(), (0, self.mla_dims[0] - dim if self.mla_dims else 0)
            )
            stored = self.misread[0](*self.pack(whole))[..., :dim]
        return super().decode(stored, half)

    @property
    def roundings(self) -> int:
        """Count the roundings that a kernel may make when it dequantises V: one or two.

        It may round the scale to 16 bits, and then code * scale, as FlashMLA does.
        """
        return 1 if self.exact_in_16_bits else 2

    def product_error(self, q: Tensor, k: Tensor, u: float) -> Tensor | None:
        if self.exact_in_16_bits:
            return None
        q, k = q[..., : self.scaled_channels], k[..., : self.scaled_channels]
        error = dots(q.square(), k.square()).sqrt_().mul_(2)  # the elements' roundings add in quadrature
        for parts in zip(*(x.split(self.group or x.shape[-1], dim=-1) for x in (q, k)), strict=True):
            error += dots(*parts).abs_()  # a scale's rounding is common to its group
        return error.mul_(u)

    def mistake(self, name: str, summary: str, unpack: Unpack, halves: str = "kv") -> Mistake:
        """Describe a kernel that unpacks K, V or both with this function."""
        return Mistake(name, summary, replace(self, misread=(unpack, halves)), "cache-scales")

    def with_scales(
        self, name: str, summary: str, edit: Callable[[Tensor], Tensor], halves: str = "kv"
    ) -> Mistake:
        """Describe a kernel that takes `edit(scales)` for a token's stored scales."""
        return self.mistake(
            name, summary, lambda codes, scales, *rest: self.unpack(codes, edit(scales), *rest), halves
        )

    def group_mistakes(self, groups: int | None = None) -> Iterator[Mistake]:
        """Yield the ways to take another group's scale. A token's first `groups` scales are in use."""
        for name, summary, edit in (
            (
                "first-scale",
                "applies each token's first scale to all its groups",
                lambda s: s[..., :1].expand_as(s),
            ),
            ("next-scale", "gives each group of channels the next group's scale", lambda s: s.roll(-1, -1)),
            ("reversed-scales", "reads each token's scales in reverse order", lambda s: s.flip(-1)),
        ):
            yield self.with_scales(name, summary, lambda s, edit=edit: _in_front(s, edit, groups))  # type: ignore[misc]

    def float_scale_mistakes(self) -> Iterator[Mistake]:
        """Yield the ways to drop or round a scale that is stored in float32."""
        yield self.with_scales("ignored", f"ignores {self.title}", torch.ones_like)
        yield self.with_scales(
            "scale-rounded-up", "rounds each scale up to a power of two", next_power_of_two
        )
        nearest = "rounds each scale to the nearest power of two"
        yield self.with_scales("scale-rounded", nearest, lambda s: s.log2().round().exp2())
        yield self.with_scales(
            "scale-inverted", "divides by the scales instead of multiplying", torch.reciprocal
        )


def _in_front(scales: Tensor, edit: Callable[[Tensor], Tensor], groups: int | None) -> Tensor:
    """Edit the first `groups` scales. fp8 goes as bytes, since torch cannot roll or flip it."""
    edited = scales.clone()
    plain = edited.view(torch.uint8) if scales.element_size() == 1 else edited
    plain[..., :groups] = edit(plain[..., :groups].clone())
    return edited


@lru_cache(maxsize=64)  # not for a user's format, which equals any other of its name
def _blank_parts(form: PackedCache, dim: int) -> Parts:
    return form.pack(torch.zeros(dim))
