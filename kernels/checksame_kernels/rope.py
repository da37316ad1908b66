"""Rotary position embedding."""

import math
from dataclasses import dataclass
from numbers import Integral

import torch
from torch import Tensor

from checksame_kernels.arguments import ELEMENT_NAMES, check_finite, check_tensor, check_writable, rows_of
from checksame_kernels.build import Specialisation
from checksame_kernels.chips import resolve
from checksame_kernels.launch import load
from checksame_kernels.params import RopeParams, Rotation


@dataclass(frozen=True)
class Rope:
    """Pair i of the first `dim` channels (None: all) turns by `position / scale * base ** (-2 i / dim)`.

    The pair is the channels (i, i + dim / 2), or if `interleaved` (2 i, 2 i + 1).
    """

    base: float = 1e4
    scale: float = 1.0
    dim: int | None = None
    interleaved: bool = False

    def rotation(self, head_dim: int) -> Rotation:
        check_finite("the RoPE base", self.base, positive=True)
        check_finite("the RoPE scale", self.scale, positive=True)
        dim = head_dim if self.dim is None else self.dim
        if not isinstance(dim, Integral) or dim % 2 or not 0 < dim <= head_dim:
            raise ValueError(f"the RoPE dim is {dim!r}; expected an even integer from 2 to {head_dim}")
        return Rotation(
            1 / (math.tau * self.scale), 2 * math.log2(self.base) / dim, dim // 2, self.interleaved
        )


def check_rope(rope: Rope | None, head_dim: int) -> None:
    if not isinstance(rope, Rope | None):
        raise ValueError(f"rope is {rope!r}; expected a Rope or None")
    if rope:
        rope.rotation(head_dim)


def rope_kernel(dtype: torch.dtype) -> Specialisation:
    return Specialisation("sm80/rope.cu", 128, defines=(("ELEMENT", ELEMENT_NAMES[dtype]),))


def apply_rope(q: Tensor, k: Tensor, positions: Tensor, rope: Rope | None = None) -> None:
    """Rotates `q` and `k`, both `[tokens, heads, dim]`, in place. `positions` is int32 `[tokens]`."""
    check_tensor("q", q, {"tokens": None, "q_heads": None, "dim": None}, ELEMENT_NAMES)
    tokens, q_heads, dim = q.shape
    check_tensor("k", k, {"tokens": tokens, "kv_heads": None, "dim": dim}, [q.dtype], q.device)
    check_tensor("positions", positions, {"tokens": tokens}, [torch.int32], q.device)
    check_rope(rope, dim)
    check_writable("q", q)
    check_writable("k", k)
    positions = positions.contiguous()
    params = RopeParams(
        positions.data_ptr(),
        rows_of("q", q, q.element_size()),
        rows_of("k", k, k.element_size()),
        (rope or Rope()).rotation(dim),
        q_heads,
        k.shape[1],
    )
    if tokens:
        load(rope_kernel(q.dtype), resolve(q.device)).launch(tokens, params)
