"""Rotary position embedding."""

import torch
from torch import Tensor

from checksame_kernels.families.settings import Rope, check_rope
from checksame_kernels.runtime.arguments import ELEMENT_NAMES, check_tensor, check_writable, rows_of
from checksame_kernels.runtime.build import Specialisation
from checksame_kernels.runtime.chips import resolve
from checksame_kernels.runtime.launch import load
from checksame_kernels.runtime.params import RopeParams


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
