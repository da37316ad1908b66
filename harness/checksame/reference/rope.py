"""Rotary position embedding in float64."""

import torch
from torch import Tensor

from checksame.problem import Rope


def _pairs(rope: Rope, head_dim: int) -> tuple[slice, slice]:
    dim = rope.dim or head_dim
    return (
        (slice(0, dim, 2), slice(1, dim, 2)) if rope.interleaved else (slice(dim // 2), slice(dim // 2, dim))
    )


def _pair_angles(positions: Tensor, rope: Rope, head_dim: int) -> Tensor:
    dim = rope.dim or head_dim
    exponents = torch.arange(0, dim, 2, dtype=torch.float64, device=positions.device) / dim
    return positions.double()[..., None] / rope.scale * rope.base**-exponents


def rotate(x: Tensor, positions: Tensor, rope: Rope) -> Tensor:
    """`positions` broadcasts against all but the last axis of x."""
    first, second = _pairs(rope, x.shape[-1])
    angles = _pair_angles(positions, rope, x.shape[-1])
    cos, sin = angles.cos(), angles.sin()
    x = x.double()
    turned = x.clone()
    turned[..., first] = x[..., first] * cos - x[..., second] * sin
    turned[..., second] = x[..., second] * cos + x[..., first] * sin
    return turned


def pair_norms(x: Tensor, rope: Rope) -> Tensor:
    """For each channel, the most that any rotation can make of it."""
    first, second = _pairs(rope, x.shape[-1])
    norms = x.abs()
    norms[..., first] = norms[..., second] = torch.hypot(x[..., first], x[..., second])
    return norms


def channel_angles(positions: Tensor, rope: Rope, head_dim: int) -> Tensor:
    """How far each channel turns, in radians: [..., head_dim]."""
    first, second = _pairs(rope, head_dim)
    angles = positions.new_zeros((*positions.shape, head_dim), dtype=torch.float64)
    angles[..., first] = angles[..., second] = _pair_angles(positions, rope, head_dim).abs()
    return angles
