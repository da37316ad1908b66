"""Attention sinks: one logit for each head joins the softmax sum and the LSE, and has no value."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from checksame.attention.feature import Draw, Keeps
from checksame.attention.places import Shape
from checksame.attention.score_mod import ScoreMod


@dataclass(frozen=True)
class Sinks(ScoreMod):
    """Switches attention sinks on.

    The sink logits are an input like q, K and V, and are held with them as `Tokens.sinks`.
    """

    sinks: bool = False

    name = "sinks"
    title = "the sinks"
    example: ClassVar = {"sinks": True}
    keeps = frozenset({Keeps.ANY_BATCH, Keeps.LONG_SUMS})
    telling_values = ("shifted", "level")  # scores far above the sink, and far below it

    @classmethod
    def unused(cls) -> Mapping[str, Any]:
        return {"sinks": None}

    def given(self, shape: Shape, device: torch.device, flat_mask: Callable[[], Tensor]) -> Mapping[str, Any]:
        return {}

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any], shape: Shape) -> Mapping[str, Any]:
        return {"sinks": True}

    def extra_logits(self, sinks: Tensor | None) -> Tensor | None:
        return sinks

    @classmethod
    def draw(cls, draw: Draw) -> "Sinks":
        return cls(True)
