"""A soft cap: a score s becomes cap * tanh(s / cap)."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from checksame.attention.feature import Draw, Keeps, Mistake
from checksame.attention.places import Places, Shape
from checksame.attention.score_mod import ErrorTerms, ScoreMod, plus
from checksame.basics.choices import pick
from checksame.errors import require

_TANH = 2.0**-10  # twice the relative error of the hardware's tanh.approx


@dataclass(frozen=True)
class SoftCap(ScoreMod):
    logits_soft_cap: float = 0.0

    name = "soft_cap"
    title = "logits_soft_cap"
    example: ClassVar = {"logits_soft_cap": 2.0}
    keeps = frozenset(Keeps)
    telling_values = ("sharp", "sharp", "shifted") * 2  # scores that reach the cap, and that lie far past it

    def check(self, shape: Shape) -> None:
        cap = self.logits_soft_cap
        require(0 < cap < math.inf, f"logits_soft_cap must be positive, or 0 for none, not {cap}")

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any], shape: Shape) -> Mapping[str, Any]:
        return {"logits_soft_cap": float(arguments["logits_soft_cap"])}

    def apply(self, scores: Tensor, places: Places) -> Tensor:
        return (scores / self.logits_soft_cap).tanh_().mul_(self.logits_soft_cap)

    def error(self, terms: ErrorTerms, earlier: Tensor | None) -> Tensor:
        return plus(earlier, terms.after.abs().mul_(_TANH + 2 * terms.u * terms.low))

    @property
    def added_magnitude(self) -> float:
        """Half the cap: a tanh that is computed from exp has an absolute error, which the cap multiplies."""
        return self.logits_soft_cap / 2

    @classmethod
    def at_strength(cls, strength: float) -> Mapping[str, Any]:
        """Return the soft cap for a strength, which is proportional to 1 / cap^2.

        That is because a large cap lowers a score s by s^3 / (3 * cap^2).
        """
        return {"logits_soft_cap": 100 / strength**0.5 if strength > 0 else 0.0}

    @classmethod
    def draw(cls, draw: Draw) -> "SoftCap":
        return cls(pick(draw.between, [30.0, 50.0, 5.0, 5.0, 1.0, 2.0]))

    def mistakes(self, scale: float) -> Iterator[Mistake]:
        yield from super().mistakes(scale)
        early = SoftCap(self.logits_soft_cap * scale)
        yield Mistake("before-scale", "caps the scores before it scales them", early, "scale")
