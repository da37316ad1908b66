"""Rotary position embedding (RoPE), in place."""

import torch
from torch import Tensor
from torch.compiler import is_compiling

from checksame_kernels.families.settings import Rope, check_rope
from checksame_kernels.ops.library import define
from checksame_kernels.runtime.arguments import ELEMENT_NAMES, check_tensor, check_writable, rows_of
from checksame_kernels.runtime.build import Specialisation, sources_in_use
from checksame_kernels.runtime.chips import resolve
from checksame_kernels.runtime.launch import PreparedRecipes, recipes, small_launch
from checksame_kernels.runtime.launcher import launcher
from checksame_kernels.runtime.params import RopeParams

_DEFAULT = Rope()


def rope_kernel(dtype: torch.dtype) -> Specialisation:
    return Specialisation("sm80/rope.cu", 128, defines=(("ELEMENT", ELEMENT_NAMES[dtype]),))


def apply_rope(q: Tensor, k: Tensor, positions: Tensor, rope: Rope | None = None) -> None:
    """Rotates `q` and `k`, both `[tokens, heads, dim]`, in place. `positions` is int32 `[tokens]`."""
    rope = _DEFAULT if rope is None else rope
    if not isinstance(rope, Rope):
        _checked(q, k, positions, rope)  # raises
    if is_compiling():
        return _OPERATOR(q, k, positions, rope.base, rope.scale, rope.dim, rope.interleaved)
    return launcher().call(
        _calls,
        b"000",
        q,
        k,
        positions,
        rope.base,
        rope.scale,
        rope.dim,
        rope.interleaved,
        sources_in_use.get(),
    )


def _checked(q: Tensor, k: Tensor, positions: Tensor, rope: Rope) -> bytes:
    check_tensor("q", q, {"tokens": None, "q_heads": None, "dim": None}, ELEMENT_NAMES)
    tokens, q_heads, dim = q.shape
    check_tensor("k", k, {"tokens": tokens, "kv_heads": None, "dim": dim}, [q.dtype], q.device)
    check_tensor("positions", positions, {"tokens": tokens}, [torch.int32], q.device)
    check_rope(rope, dim)
    check_writable("q", q)
    check_writable("k", k)
    rows = (rows_of("q", q, q.element_size()), rows_of("k", k, k.element_size()))
    params = RopeParams(0, *rows, rope.rotation(dim), q_heads, k.shape[1], positions.stride(0))
    if not tokens:
        return b""
    device, bindings = resolve(q.device), {"q.data": "q", "k.data": "k", "positions": "positions"}
    launch = small_launch(rope_kernel(q.dtype), device, params, bindings, blocks="tokens")
    return recipes(device, ("tokens", "q", "k", "positions"), launch)


_calls = PreparedRecipes(lambda q, k, positions, *options: _checked(q, k, positions, Rope(*options[:-1])))
_OPERATOR = define(
    "apply_rope(Tensor(a!) q, Tensor(b!) k, Tensor positions, "
    "float base, float scale, int? dim, bool interleaved) -> ()",
    lambda q, k, positions, *options: apply_rope(q, k, positions, Rope(*options)),
)
