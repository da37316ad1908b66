"""Q, K and V as views of one projection."""

from torch import Tensor


def split_qkv(
    fused: Tensor, q_heads: int, kv_heads: int, dim: int, v_dim: int | None = None, bias: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Split a fused QKV projection into views [tokens, heads, dim], after adding `bias` in place."""
    shapes = ((q_heads, dim), (kv_heads, dim), (kv_heads, v_dim or dim))
    widths = [heads * size for heads, size in shapes]
    if fused.ndim != 2 or fused.shape[1] != sum(widths):
        raise ValueError(f"fused has shape {list(fused.shape)}; expected [tokens, {sum(widths)}]")
    if bias is not None:
        if bias.shape != fused.shape[1:]:
            raise ValueError(f"bias has shape {list(bias.shape)}; expected [{sum(widths)}]")
        fused += bias
    q, k, v = (part.unflatten(1, shape) for part, shape in zip(fused.split(widths, 1), shapes, strict=True))
    return q, k, v
