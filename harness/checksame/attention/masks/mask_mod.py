"""A user's own mask: `mask_mod(b, h, q_idx, kv_idx)` as in FlexAttention, on tensors that broadcast.

`b` is the request's place in the batch, and `q_idx` the query's position. It can only hide more keys.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from checksame.attention.feature import Keeps, Mistake
from checksame.attention.mask import Mask, Stage
from checksame.attention.places import Places
from checksame.attention.user_mod import MISREADINGS, call_mod, named_mod
from checksame.errors import ChecksameError


def dilated(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
    """Show a query its near keys and every third one, from an offset that depends on request and head."""
    return ((q_idx - kv_idx).abs() < 2) | ((q_idx - kv_idx + b + h) % 3 == 0)


@dataclass(frozen=True)
class MaskMod(Mask):
    mask_mod: str = ""  # a UserMod once the function is known

    name = "mask_mod"
    title = "its mask_mod"
    example: ClassVar = {"mask_mod": dilated}
    keeps = frozenset({Keeps.LONG_SUMS, Keeps.ZERO_SCORES, Keeps.EQUAL_SCORES})
    in_mla = True
    from_backend = True

    @property
    def stage(self) -> Stage:
        return Stage.HIDE_LAST

    @classmethod
    def convert(cls, key: str, value: Any) -> str:
        return named_mod(key, value)

    @classmethod
    def unused(cls) -> Mapping[str, Any]:
        return {"mask_mod": None}

    def visible(self, places: Places) -> Tensor:
        visible = call_mod(self.name, self.mask_mod, places)
        if visible.dtype != torch.bool:
            raise ChecksameError(f"mask_mod {self.mask_mod} returned {visible.dtype}, not booleans")
        return visible

    def mistakes(self, scale: float) -> Iterator[Mistake]:
        yield from super().mistakes(scale)
        for name, how, misread in MISREADINGS:
            yield self.misreading(name, f"calls its mask_mod with {how}", misread)
