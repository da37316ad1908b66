"""Rotary position embedding (RoPE), in place."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.compiler import is_compiling

from checksame_kernels.families.settings import Rope, check_rope
from checksame_kernels.ops.library import define
from checksame_kernels.runtime.arguments import ELEMENT_NAMES, check_tensor, check_writable, rows_of
from checksame_kernels.runtime.build import Specialisation, sources_in_use
from checksame_kernels.runtime.chips import resolve
from checksame_kernels.runtime.launch import Launch, PreparedCalls, load, prepare
from checksame_kernels.runtime.launcher import launcher
from checksame_kernels.runtime.params import RopeParams

_DEFAULT = Rope()
_calls: PreparedCalls[Callable[..., None]] = PreparedCalls()


def rope_kernel(dtype: torch.dtype) -> Specialisation:
    return Specialisation("sm80/rope.cu", 128, defines=(("ELEMENT", ELEMENT_NAMES[dtype]),))


def apply_rope(q: Tensor, k: Tensor, positions: Tensor, rope: Rope | None = None) -> None:
    """Rotates `q` and `k`, both `[tokens, heads, dim]`, in place. `positions` is int32 `[tokens]`."""
    rope = _DEFAULT if rope is None else rope
    options = (rope.base, rope.scale, rope.dim, rope.interleaved) if isinstance(rope, Rope) else (rope,)
    if is_compiling():
        return _OPERATOR(q, k, positions, *options)
    key, tokens = launcher().describe(b"000", q, k, positions, sources_in_use.get(), *options)
    launch = _calls.get(key) or _calls.keep(key, _prepare(q, k, positions, rope))
    return launch(q, k, positions, tokens)


def _prepare(q: Tensor, k: Tensor, positions: Tensor, rope: Rope) -> Callable[..., None]:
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
        return lambda *_: None
    device, bindings = resolve(q.device), {"q.data": "q", "k.data": "k", "positions": "positions"}
    launch = Launch(load(rope_kernel(q.dtype), device), params, bindings, blocks="tokens")
    return prepare(device, ("q", "k", "positions", "tokens"), launch)


_OPERATOR = define(
    "apply_rope(Tensor(a!) q, Tensor(b!) k, Tensor positions, "
    "float base, float scale, int? dim, bool interleaved) -> ()",
    lambda q, k, positions, *options: apply_rope(q, k, positions, Rope(*options)),
)
