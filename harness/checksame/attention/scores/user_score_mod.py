"""A user's own score mod: `score_mod(score, b, h, q_idx, kv_idx)` as in FlexAttention, on broadcast tensors.

It gets the scaled scores after every built-in mod. `b` is the request's place in the batch, and `q_idx` the
query's position.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from checksame.attention.feature import Keeps, Mistake
from checksame.attention.places import Places
from checksame.attention.score_mod import FP32_SCORE, ErrorTerms, ScoreMod, dots, plus
from checksame.attention.user_mod import MISREADINGS, call_mod, named_mod
from checksame.errors import ChecksameError


def rippled(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
    """Halve the score, and add a bias that repeats with the distance and depends on request and head."""
    return score / 2 + (q_idx - kv_idx + b + 2 * h) % 5 / 2


@dataclass(frozen=True)
class UserScoreMod(ScoreMod):
    score_mod: str = ""  # a UserMod once the function is known

    name = "score_mod"
    title = "its score_mod"
    example: ClassVar = {"score_mod": rippled}
    keeps = frozenset({Keeps.LONG_SUMS})
    in_mla = True
    from_backend = True
    may_hide_keys = True

    @classmethod
    def convert(cls, key: str, value: Any) -> str:
        return named_mod(key, value)

    @classmethod
    def unused(cls) -> Mapping[str, Any]:
        return {"score_mod": None}

    def apply(self, scores: Tensor, places: Places) -> Tensor:
        result = call_mod(self.name, self.score_mod, places, scores)
        if not result.is_floating_point():
            raise ChecksameError(f"score_mod {self.score_mod} returned {result.dtype}, not scores")
        return torch.empty_like(scores).copy_(result)

    def error(self, terms: ErrorTerms, earlier: Tensor | None) -> Tensor:
        """Estimate each score's error after the user's function, by evaluating that function.

        This measures how it propagates its input's error, and how its fp32 result differs from float64.
        """
        before, places = terms.before, terms.places
        slack = plus(earlier, dots(terms.q, terms.k).mul_(FP32_SCORE * terms.scale))
        if terms.low:
            slack = slack + 2 * terms.u * before.abs()
        moved = [(self.apply(before + way * slack, places) - terms.after).abs_() for way in (-1, 1)]
        rounded = before.float()
        inside = (self.apply(rounded, places) - self.apply(rounded.double(), places)).abs_()
        error = torch.maximum(*moved) + 4 * inside + FP32_SCORE * terms.after.abs()
        return error.nan_to_num_(nan=0, posinf=0)  # where the mod hides the key

    def mistakes(self, scale: float) -> Iterator[Mistake]:
        yield from super().mistakes(scale)
        yield self.mistake(
            "before-scale",
            "applies its score_mod before the scale",
            lambda scores, at: self.apply(scores / scale, at) * scale,
        )
        for name, how, misread in MISREADINGS:
            yield self.misreading(name, f"calls its score_mod with {how}", misread)
