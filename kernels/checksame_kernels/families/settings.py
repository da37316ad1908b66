"""The part of a plan that goes into a launch's arguments, and so into a captured graph."""

import math
from dataclasses import dataclass
from numbers import Integral

import torch

from checksame_kernels.runtime.arguments import FP8, HALF_DTYPES, check_choice, check_finite
from checksame_kernels.runtime.params import AttentionParams, Divisor, Paging, Rotation

HEAD_DIMS = ((64, 64), (128, 128), (192, 192), (256, 256), (192, 128), (512, 512))  # (QK, V)
MLA_DIMS = ((576, 512), (512, 512), (320, 256))  # (key, its latent part)
MLA_LATENT_DIM, MLA_ROPE_DIM = 512, 64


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


def check_dtypes(dtype: torch.dtype, q_dtype: torch.dtype, kv_dtype: torch.dtype) -> None:
    check_choice("dtype", dtype, HALF_DTYPES)
    check_choice("kv_dtype", kv_dtype, (dtype, FP8))
    check_choice("q_dtype", q_dtype, (dtype, FP8))
    if q_dtype == FP8 and kv_dtype != FP8:
        raise ValueError(f"q_dtype is {q_dtype}, which needs an fp8 cache; kv_dtype is {kv_dtype}")


@dataclass(frozen=True)
class Operands:
    """What an attention kernel is compiled for."""

    dtype: torch.dtype
    qk_dim: int
    v_dim: int
    mla: bool = False
    fp8_cache: bool = False
    fused_rope: bool = False
    general_masks: bool = False  # masks beyond causality and the left window, and ALiBi
    fp8_query: bool = False

    @property
    def q_dtype(self) -> torch.dtype:
        return FP8 if self.fp8_query else self.dtype

    @property
    def kv_dtype(self) -> torch.dtype:
        return FP8 if self.fp8_cache else self.dtype

    @property
    def key_elements(self) -> int:
        return self.qk_dim + (0 if self.mla else self.v_dim)

    @property
    def key_bytes(self) -> int:
        return self.key_elements * (1 if self.fp8_cache else 2)


@dataclass(frozen=True)
class Settings:
    operands: Operands
    q_heads: int
    kv_heads: int
    page_size: int
    by_address: bool
    causal: bool
    sm_scale: float
    out_dtype: torch.dtype
    batch_invariant: bool
    kernel: str
    window_left: int = -1
    logits_soft_cap: float = 0.0
    rope: Rope | None = None

    @property
    def group(self) -> int:
        return self.q_heads // self.kv_heads

    def params(self, k_scale: float = 1.0, q_scale: float = 1.0) -> AttentionParams:
        """Returns the kernel's arguments, less the tensors."""
        cap, log2_e = self.logits_soft_cap, math.log2(math.e)
        params = AttentionParams(
            paging=Paging(Divisor.of(self.page_size), self.by_address),
            kv_heads=Divisor.of(self.kv_heads),
            group=Divisor.of(self.group),
            causal=self.causal,
            window_left=self.window_left,
            fp8_out=self.out_dtype == FP8,
            score_scale=self.sm_scale * (q_scale * k_scale) * (1 / cap if cap else log2_e),
            cap=cap * log2_e,
            v_scale=1.0,
            out_scale=1.0,
        )
        if self.rope:
            params.rotation = self.rope.rotation(self.operands.qk_dim)
        return params
