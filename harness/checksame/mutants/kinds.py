"""The kinds of fault in public reports of attention kernels, and the list of mutants."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from typing import TypeVar

_Class = TypeVar("_Class", bound=type)


class Kind(Enum):
    EMPTY = "empty rows"
    MASK = "mask, window, length"
    CAPACITY = "offsets, capacities"
    EXTREME = "extreme values"
    STALE = "graphs, stale plans"
    UNUSED = "unused slots"
    SHAPE = "odd groups and dims"
    DROPPED = "dropped arguments"
    RACE = "races, hangs"
    LSE = "LSE conventions"
    SPLIT = "splits, batch mates"
    STRIDE = "strides"


@dataclass(frozen=True)
class Mutant:
    kind: Kind
    kernel: type
    given_name: str = ""  # by default it follows from the class's

    @property
    def name(self) -> str:
        return (
            self.given_name
            or re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[a-z])(?=[0-9])", "-", self.kernel.__name__).lower()
        )

    @property
    def fault(self) -> str:
        return inspect.cleandoc(self.kernel.__doc__ or "")

    @property
    def original(self) -> type:
        """The correct kernel class that this mutant subclasses."""
        return self.kernel.__bases__[0]

    @property
    def target(self) -> str:
        """The mutant as `--backend` takes it."""
        return f"{self.kernel.__module__}:{self.kernel.__name__}"


REGISTERED: list[Mutant] = []


def mutant(kind: Kind, name: str = "") -> Callable[[_Class], _Class]:
    def register(kernel: _Class) -> _Class:
        REGISTERED.append(Mutant(kind, kernel, name))
        return kernel

    return register
