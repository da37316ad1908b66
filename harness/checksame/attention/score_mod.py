"""The base class of score mods, which change the scores before the softmax.

Axes: b tile, h KV head, m query, g query head of the group, n key, d channel.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from checksame.attention.feature import Feature, Mistake
from checksame.attention.places import Places

FP32_SCORE = 2.0**-20  # the relative error of an fp32 score from tensor cores, which truncate


def dots(q: Tensor, k: Tensor) -> Tensor:
    """Multiply bhmgd and bhnd to bhmgn."""
    return head_products(q, k.flatten(0, 1).mT)


def head_products(rows: Tensor, matrices: Tensor) -> Tensor:
    """Multiply rows [b, h, m, g, x] by matrices [b * h, x, y]. `einsum` takes thrice as long to launch."""
    b, h, m, g, width = rows.shape
    return torch.bmm(rows.reshape(b * h, m * g, width), matrices).view(b, h, m, g, matrices.shape[2])


@dataclass(frozen=True)
class ErrorTerms:
    """What a score mod's rounding error may depend on. Tensors are float64."""

    places: Places  # bhmgn
    q: Tensor  # bhmgd, the magnitudes of the channels
    k: Tensor  # bhnd
    scale: float
    u: float  # the unit roundoff of the kernel's operands
    low: bool  # the kernel keeps its scores at that precision, not in fp32
    before: Tensor  # bhmgn, the scores that this mod was given
    after: Tensor  # and those that it returned


@dataclass(frozen=True)
class ScoreMod(Feature):
    """Override the steps that the feature changes. Each default leaves attention as it is."""

    may_hide_keys: ClassVar[bool] = False  # `apply` may return minus infinity

    def prepare(self, q: Tensor, k: Tensor, places: Places) -> tuple[Tensor, Tensor]:
        """Transform q (bhmgd) and K (bhnd) before their product."""
        return q, k

    def apply(self, scores: Tensor, places: Places) -> Tensor:
        """Return the modified scores (bhmgn), without writing to `scores`."""
        return scores

    def extra_logits(self, sinks: Tensor | None) -> Tensor | None:
        """Return a logit for each head that joins the softmax sum, given the call's `sinks` tensor."""
        return None

    def channel_sizes(self, sizes: Tensor) -> Tensor:
        """Bound the magnitudes of q's or K's channels after `prepare`, given those before it."""
        return sizes

    def error(self, terms: ErrorTerms, earlier: Tensor | None) -> Tensor | None:
        """Bound the error of each score after this mod, given the bound before it.

        None means no more than the error of an fp32 product, which the output's bound always allows.
        """
        return earlier

    @property
    def added_magnitude(self) -> float:
        """The amount that this mod adds to scale * |q| . |k|, the magnitude that fp32 error scales with."""
        return 0.0

    @classmethod
    def at_strength(cls, strength: float) -> Mapping[str, Any]:
        """Return case keys by which a replay can fit the mod to a result, if it has one number to fit.

        A strength of 0 is no mod. From there the scores change smoothly, and usual values are near 1.
        """
        return {}

    def mistake(self, name: str, summary: str, apply: Callable[[Tensor, Places], Tensor]) -> Mistake:
        """Describe a kernel that applies `apply` in place of this mod."""
        return Mistake(name, summary, _Mistaken(apply, self), "score-mod")

    def misreading(self, name: str, summary: str, misread: Callable[[Places], Places]) -> Mistake:
        """Describe a kernel that applies this mod at the wrong places."""
        return self.mistake(name, summary, lambda scores, places: self.apply(scores, misread(places)))


@dataclass(frozen=True)
class _Mistaken(ScoreMod):
    rule: Callable[[Tensor, Places], Tensor]
    intended: ScoreMod

    def apply(self, scores: Tensor, places: Places) -> Tensor:
        return self.rule(scores, places)

    def error(self, terms: ErrorTerms, earlier: Tensor | None) -> Tensor | None:
        return self.intended.error(terms, earlier)


def plus(earlier: Tensor | None, error: Tensor) -> Tensor:
    """Add two error bounds, of which the first may be absent."""
    return error if earlier is None else earlier + error
