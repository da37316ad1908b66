"""Rotary position embedding (RoPE): its parameters, and the rotation in float64."""

import math
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from checksame.basics.choices import Between, pick, rarely
from checksame.errors import require


@dataclass(frozen=True)
class Rope:
    """Pair i of a head's first `dim` channels turns by the angle position / scale * base^(-2i/dim)."""

    base: float = 1e4
    scale: float = 1.0
    dim: int | None = None  # None: the whole head
    interleaved: bool = False  # pairs are (2i, 2i + 1), not (i, i + dim/2)


def check_rope(rope: Rope, head_dim: int) -> None:
    dim = head_dim if rope.dim is None else rope.dim
    require(0 < dim <= head_dim and dim % 2 == 0, f"rope dim {dim} must be even and fit the head")
    positive = 0 < rope.base < math.inf and 0 < rope.scale < math.inf
    require(positive, "rope base and scale must be positive and finite")
    require(
        min(rope.base, rope.scale) >= 1e-12, "rope base and scale must be at least 1e-12"
    )  # for fp32 angles


def draw_rope(between: Between, head_dim: int) -> Rope:
    whole_or_half = [None, None, None, head_dim // 4 * 2 or None]
    return Rope(
        base=pick(between, [1e4, 5e5, 1e6]),
        scale=pick(between, [1.0, 4.0, 2.5]),
        dim=pick(between, whole_or_half) if head_dim % 2 == 0 else head_dim - 1,
        interleaved=rarely(between, 4),
    )


def _pairs(rope: Rope, head_dim: int) -> tuple[slice, slice]:
    dim = rope.dim or head_dim
    return (
        (slice(0, dim, 2), slice(1, dim, 2)) if rope.interleaved else (slice(dim // 2), slice(dim // 2, dim))
    )


@lru_cache(maxsize=16)
def _frequencies(base: float, dim: int, device: torch.device) -> Tensor:
    return base ** -(torch.arange(0, dim, 2, dtype=torch.float64, device=device) / dim)


def _pair_angles(positions: Tensor, rope: Rope, head_dim: int) -> Tensor:
    frequencies = _frequencies(rope.base, rope.dim or head_dim, positions.device)
    return positions.double()[..., None] / rope.scale * frequencies


def rotate(x: Tensor, positions: Tensor, rope: Rope) -> Tensor:
    """Rotate x by its positions, which broadcast against all but the last axis of x."""
    first, second = _pairs(rope, x.shape[-1])
    angles = _pair_angles(positions, rope, x.shape[-1])
    cos, sin = angles.cos(), angles.sin()
    x = x.double()
    turned = x.clone()
    a, b = x[..., first], x[..., second]
    turned[..., first] = a * cos - b * sin
    turned[..., second] = b * cos + a * sin
    return turned


def pair_norms(x: Tensor, rope: Rope) -> Tensor:
    """Return for each channel the largest magnitude that any rotation can give it."""
    first, second = _pairs(rope, x.shape[-1])
    norms = x.abs()
    norms[..., first] = norms[..., second] = torch.hypot(x[..., first], x[..., second])
    return norms


def channel_angles(positions: Tensor, rope: Rope, head_dim: int) -> Tensor:
    """Return how far each channel turns, in radians: [..., head_dim]."""
    first, second = _pairs(rope, head_dim)
    angles = positions.new_zeros((*positions.shape, head_dim), dtype=torch.float64)
    angles[..., first] = angles[..., second] = _pair_angles(positions, rope, head_dim).abs()
    return angles
