"""ALiBi: a score gains -slope * |position - key|, with one slope for each query head, after any cap."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from checksame.attention.feature import Draw, Keeps, Mistake
from checksame.attention.places import Places, Shape
from checksame.attention.score_mod import ErrorTerms, ScoreMod, plus
from checksame.basics.choices import pick
from checksame.errors import require

_BIAS = 2.0**-22  # four fp32 roundings: of the slope, its product, the sum and a change of base
_LARGEST_SLOPE = 2**16


def standard_slopes(heads: int) -> tuple[float, ...]:
    """Return the slopes of the ALiBi paper: 2^(-8/n), 2^(-16/n), ... for n heads, if n is a power of two."""
    n = 1 << heads.bit_length() - 1
    return tuple(2 ** (-8 * (h + 1) / n if h < n else -4 * (2 * (h - n) + 1) / n) for h in range(heads))


@dataclass(frozen=True)
class Alibi(ScoreMod):
    alibi: bool | tuple[float, ...] = False  # True: the standard slopes
    group: int = field(default=1, kw_only=True, repr=False)  # query heads for each KV head

    name = "alibi"
    title = "ALiBi"
    example: ClassVar = {"alibi": (0.5, 0.25, 0.1, 0.7), "causal": False, "logits_soft_cap": 5.0}
    keeps = frozenset({Keeps.ANY_BATCH})
    often_with = ("soft_cap",)
    data_keys = ("alibi",)

    def _slopes(self, heads: int) -> tuple[float, ...]:
        return standard_slopes(heads) if isinstance(self.alibi, bool) else self.alibi

    def check(self, shape: Shape) -> None:
        if self.alibi is not True:
            slopes = self._slopes(shape.q_heads)
            require(
                len(slopes) == shape.q_heads,
                f"alibi has {len(slopes)} slopes for {shape.q_heads} query heads",
            )
            require(
                all(abs(s) <= _LARGEST_SLOPE for s in slopes), "alibi slopes must lie between -2^16 and 2^16"
            )

    def resolve(self, shape: Shape) -> "Alibi":
        return Alibi(self._slopes(shape.q_heads), group=shape.group)

    def fit(self, old: Shape, new: Shape) -> "Alibi":
        slopes = self._slopes(old.q_heads)
        return (
            self if self.alibi is True else Alibi(tuple(slopes[h % len(slopes)] for h in range(new.q_heads)))
        )

    @classmethod
    def unused(cls) -> Mapping[str, Any]:
        return {"alibi_slopes": None}

    def given(self, shape: Shape, device: torch.device, flat_mask: Callable[[], Tensor]) -> Mapping[str, Any]:
        return {"alibi_slopes": self.tables(device)[0].clone()}

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any], shape: Shape) -> Mapping[str, Any]:
        return {"alibi": arguments["alibi_slopes"]}

    def arrays(self) -> tuple[np.ndarray]:
        return (np.array(self.alibi, np.float32),)

    def _slope(self, places: Places) -> Tensor:
        return self.tables(places.key.device)[0].double()[places.head]

    def apply(self, scores: Tensor, places: Places) -> Tensor:
        return scores - (self._slope(places) * places.age.abs()).to(scores.dtype)

    def error(self, terms: ErrorTerms, earlier: Tensor | None) -> Tensor:
        """Add the rounding error of the ALiBi bias to each score's error bound.

        Some kernels add slope * key instead. A causal softmax gives the same result for that, but it rounds
        more coarsely, so the bound allows for it.
        """
        distance = terms.places.age.abs()
        reach = distance.maximum(terms.places.key).double() * _BIAS + distance * (2 * terms.u * terms.low)
        return plus(earlier, self._slope(terms.places).abs() * reach)

    @classmethod
    def draw(cls, draw: Draw) -> "Alibi":
        """Draw the standard slopes, or others, which show a kernel that works its slopes out for itself."""
        steepest = pick(draw.between, (0, 0, 0.5, 0.05, 0.004))
        return cls(tuple(steepest / (1 + head * 3 % 7) for head in range(draw.q_heads)) if steepest else True)

    def mistakes(self, scale: float) -> Iterator[Mistake]:
        yield from super().mistakes(scale)
        slopes = self._slopes(0)
        heads = range(len(slopes))
        for name, summary, used in (
            ("added", "adds the ALiBi bias with the wrong sign", [-slope for slope in slopes]),
            ("scaled", "multiplies the ALiBi bias by the softmax scale", [slope * scale for slope in slopes]),
            ("in-base-2", "adds the ALiBi bias to base-2 logits", [slope * math.log(2) for slope in slopes]),
            ("of-kv-head", "indexes the ALiBi slopes by KV head", [slopes[h // self.group] for h in heads]),
            ("of-group", "indexes the ALiBi slopes within a group", [slopes[h % self.group] for h in heads]),
            ("standard", "uses the standard ALiBi slopes, not the given ones", standard_slopes(len(slopes))),
        ):
            if tuple(used) != slopes:
                yield Mistake(name, summary, Alibi(tuple(used)), "score-mod")
        yield Mistake("first", "adds the ALiBi bias before it caps the scores", self, "score-mod", first=True)
        yield self.mistake(
            "signed-distance",
            "takes position - key for the ALiBi distance, without its absolute value",
            lambda scores, at: scores - (self._slope(at) * at.age).to(scores.dtype),
        )
        from_row = "measures the ALiBi distance from a query's row, not its position"
        yield self.misreading("from-row", from_row, Places.top_left)
