"""What the reference computes, apart from its tensors."""

from dataclasses import dataclass
from typing import Literal

from checksame.problem import Case, Rope

Precision = Literal["fp32", "low"]


@dataclass(frozen=True)
class Options:
    """Query j of m sits at position n - m + j.

    It sees keys from position - window_left if there is a window, and up to its own position if causal.
    A score is cap * tanh(scale * q . k / cap), or scale * q . k without a cap.
    """

    scale: float
    causal: bool = True
    window_left: int = -1
    logits_soft_cap: float = 0.0
    rope: Rope | None = None
    k_scale: float = 1.0
    v_scale: float = 1.0

    @classmethod
    def of(cls, case: Case) -> "Options":
        return cls(
            case.scale,
            case.causal,
            case.window_left,
            case.logits_soft_cap,
            case.rope,
            case.k_scale,
            case.v_scale,
        )
