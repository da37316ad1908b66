"""The base class of masks, which say which keys a query row sees."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum, auto
from typing import ClassVar

import numpy as np
from torch import Tensor

from checksame.attention.feature import Feature, Keeps, Mistake
from checksame.attention.key_lists import KeyList
from checksame.attention.places import Places, Rows

MASK_KEEPS = frozenset({Keeps.ANY_BATCH, Keeps.ZERO_SCORES, Keeps.EQUAL_SCORES})

PATTERN = "mask pattern"  # the family of masks whose combination no kernel defines


class Stage(IntEnum):
    """Masks apply in this order. Most hide keys; a widening one shows keys that earlier stages hid."""

    CAUSAL = auto()
    WIDEN_CAUSAL = auto()
    HIDE = auto()
    WIDEN = auto()
    HIDE_LAST = auto()

    @property
    def widens(self) -> bool:
        return self in (Stage.WIDEN_CAUSAL, Stage.WIDEN)


@dataclass(frozen=True)
class Mask(Feature):
    keeps = MASK_KEEPS
    is_interval: ClassVar[bool] = False  # a row sees every key of its `key_range`
    frees_pages: ClassVar[bool] = False  # a server may free the pages left of `key_range`

    @property
    def stage(self) -> Stage:
        return Stage.HIDE

    def visible(self, places: Places) -> Tensor:
        """Return booleans that broadcast against the places: whether this mask lets the query see the key.

        Explanations also ask about queries and keys just outside a request, so table lookups must clamp.
        """
        raise NotImplementedError

    def key_range(self, rows: Rows) -> tuple[np.ndarray | int, np.ndarray | int]:
        """Return for each row a first key, and one past a last, outside of which `visible` is false.

        The reference skips the other keys. Either end may lie outside the request.
        """
        return 0, rows.keys

    @property
    def lists(self) -> tuple[KeyList, ...]:
        """The keys of each query, if the mask lists them. The reference then gathers those alone."""
        return ()

    def mistake(self, name: str, summary: str, visible: Callable[[Places], Tensor]) -> Mistake:
        """Describe a kernel that applies `visible` in place of this mask."""
        return Mistake(name, summary, _Mistaken(visible, self.stage))

    def misreading(self, name: str, summary: str, misread: Callable[[Places], Places]) -> Mistake:
        """Describe a kernel that applies this mask at the wrong places."""
        return self.mistake(name, summary, lambda places: self.visible(misread(places)))


@dataclass(frozen=True)
class _Mistaken(Mask):
    rule: Callable[[Places], Tensor]
    in_stage: Stage

    @property
    def stage(self) -> Stage:
        return self.in_stage

    def visible(self, places: Places) -> Tensor:
        return self.rule(places)
