"""A Call: one attention call in logical terms. The reference, the judge and explanations start from it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import torch

from checksame.attention import OPTIONAL, Attention, Keeps, Shape
from checksame.basics.tensors import FP8
from checksame.problem import Case, Tokens
from checksame.problem.describe import count, describe_lengths, describe_setting

# Of a kernel's scores: "low" rounds them to 16 bits, and "low-sums" also each partial sum of q . k.
# "fp8" multiplies in e4m3, and so rounds q and the weights to that.
Precision = Literal["fp32", "low", "low-sums", "fp8"]


@dataclass(frozen=True)
class Rounding:
    """What the error bounds may assume about a kernel and its inputs."""

    dtype: torch.dtype  # of the queries, the weights and the output
    precision: Precision = "fp32"
    random_v: bool = False  # V is random about zero, so the weights' roundings partly cancel
    quantised: bool = False  # K and V are codes with scales
    equal_scores: bool = False  # every weight is exp(0), which no dtype rounds
    level_scores: bool = False  # a row's scores share one error, which moves only the LSE
    new_keys: bool = False  # the queries' own keys may come from `k_new`, which is the cache's K in 16 bits

    @classmethod
    def worst_case(cls, tokens: Tokens) -> "Rounding":
        """Assume nothing about the values, as suits a model's real activations."""
        return cls(tokens.q.dtype, quantised=tokens.k.dtype == FP8)

    @property
    def low(self) -> bool:
        """Whether scores are rounded to 16 bits."""
        return self.precision in ("low", "low-sums")

    @property
    def u(self) -> float:
        """The unit roundoff. For fp32 at low precision it is that of TF32, which tensor cores truncate to."""
        if self.dtype == torch.float32 and self.low:
            return 2.0**-10
        return torch.finfo(self.dtype).eps / 2

    @property
    def tiny(self) -> float:
        """The smallest subnormal."""
        return torch.finfo(self.dtype).smallest_normal * torch.finfo(self.dtype).eps


def rounding_of(case: Case, tokens: Tokens, precision: Precision) -> Rounding:
    """Return the facts about a case's inputs that decide how much rounding error is allowed.

    For example: the dtype, whether the cache is quantised, and whether a row's scores are all equal.
    """
    attention = case.attention
    return Rounding(
        tokens.q.dtype,
        precision,
        random_v=tokens.random_v,
        quantised=attention.cache.quantised,
        equal_scores=case.values in ("census", "tally") and not attention.lacking(Keeps.ZERO_SCORES),
        level_scores=case.values == "level" and not attention.lacking(Keeps.EQUAL_SCORES),
        new_keys=attention.cache.quantised,
    )


@dataclass(frozen=True)
class Call:
    """Logical tensors, the lengths that divide them into requests, and the attention to compute."""

    tokens: Tokens
    qo_lens: Sequence[int]
    kv_lens: Sequence[int]
    attention: Attention
    rounding: Rounding

    @staticmethod
    def of(case: Case, tokens: Tokens | None = None, precision: Precision = "fp32") -> "Call":
        tokens = tokens or Tokens.generate(case)
        return Call(tokens, case.qo_lens, case.kv_lens, case.attention, rounding_of(case, tokens, precision))

    @property
    def shape(self) -> Shape:
        _, q_heads, head_dim = self.tokens.q.shape
        return Shape(tuple(self.qo_lens), tuple(self.kv_lens), q_heads, head_dim)

    def at_precision(self, precision: Precision) -> Self:
        return replace(self, rounding=replace(self.rounding, precision=precision))


def describe_call(call: Call, page_size: int | None, mla: bool = False) -> str:
    """Describe a call in one line, as `describe` does a case."""
    q, k, settings = call.tokens.q, call.tokens.k, call.attention.settings()
    parts = ["MLA"] if mla else []
    parts.append("causal" if settings["causal"] else "non-causal")
    parts.append(describe_lengths(call.qo_lens, call.kv_lens))
    parts.append(count(q.shape[1], "head") if mla else f"{q.shape[1]}/{k.shape[1]} heads, dim {q.shape[2]}")
    if page_size:
        parts.append(f"page {page_size}")
    parts += [str(q.dtype).removeprefix("torch."), f"scale {call.attention.scale:.4g}"]
    used = {key: None for kind in OPTIONAL for key, off in kind.off().items() if settings[key] != off}
    return ", ".join([*parts, *(describe_setting(key, settings[key]) for key in used)])
