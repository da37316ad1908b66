"""Hypotheses for a kernel that masks with a finite score, not minus infinity.

Hidden keys then outweigh the visible ones in rows whose scores are all very negative.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from checksame.attention import Attention, Places
from checksame.attention.mask import Mask
from checksame.attention.score_mod import ScoreMod
from checksame.judge.explain.excerpt import Excerpt, Guess
from checksame.judge.explain.suspect import Suspect

_ROUND_SCORES = (-1e3, -1e4, -5e4, -1e5)
_OUTWEIGHS = 110.0  # a score so far above another leaves that no weight in fp32


@dataclass(frozen=True)
class _StandIn(ScoreMod):
    """Gives `score` to the keys that `right` hides."""

    right: Attention
    score: float

    def apply(self, scores: Tensor, places: Places) -> Tensor:
        return scores.masked_fill(~self.right.visible(places), self.score)


def finite_masks(suspect: Suspect) -> Iterator[Guess]:
    """Yield, for each mask, hypotheses that it gives hidden keys a finite score, not minus infinity.

    The scores tried lie near those of the wrong rows, or above them.
    """
    fit = suspect.sample
    top = float(fit.excerpt.exact().lse[0, 0, ..., 0][fit.wrong].max())
    if not -float("inf") < top < -_OUTWEIGHS:
        return
    scores = [*(score for score in _ROUND_SCORES if abs(score - top) < _OUTWEIGHS), top + _OUTWEIGHS]
    for mask in reversed(fit.excerpt.attention.masks):
        summary = f"gives the keys hidden by {mask.title} a finite score, not minus infinity"
        for score in () if mask.stage.widens else scores:
            yield Guess("finite-mask", summary, partial(with_stand_in, type(mask), score))


def with_stand_in(kind: type[Mask], score: float, excerpt: Excerpt, first: bool = False) -> Excerpt:
    """Give `score` to the keys that a mask hides: after the score mods, or `first`."""
    right = excerpt.attention
    others = tuple(feature for feature in right.features if not isinstance(feature, kind))
    stand_in = _StandIn(right, score)
    wrong = replace(right, features=(stand_in, *others) if first else (*others, stand_in))
    return replace(excerpt, attention=wrong, hidden=excerpt.hidden_under(wrong))
