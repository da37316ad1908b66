"""What a dump holds, whoever wrote it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from checksame.dumps.attention import Dumped
from checksame.dumps.dtypes import FLOATS
from checksame.dumps.tensors import Lazy, Shape, Tensor

Side = Literal["a", "b", "baseline"]


class Key(NamedTuple):
    """What pairs an entry with one of the other side."""

    step: int | None
    layer: int | None
    name: str
    rank: int | None = None
    occurrence: int = 0  # among entries that agree in all the above

    def __str__(self) -> str:
        numbers = (("step", self.step), ("layer", self.layer), ("rank", self.rank))
        parts = [f"{word} {number}" for word, number in numbers if number is not None]
        return ", ".join(
            [*parts, self.name + (f" (occurrence {self.occurrence + 1})" if self.occurrence else "")]
        )


@dataclass(frozen=True, slots=True)
class Paged:
    """Marks a cache that has been put in logical token order."""

    locate: Callable[[int], dict[str, int]]  # a logical token's request, token, page and slot
    pool: Callable[
        [], tuple[Tensor, np.ndarray]
    ]  # the cache as [pages, slots, ...], and which slots are unused


@dataclass(frozen=True, eq=False)
class Site:
    """Where a dump holds an attention call."""

    key: Key
    file: str
    load: Callable[[], Dumped]  # raises NotReplayable, InvalidCall, or what a damaged file does
    from_options: bool = False  # its scale and length are the user's


@dataclass(slots=True)
class Entry:
    key: Key
    value: Lazy | str  # what is not numbers is compared as its text
    file: str  # relative to the dump
    bare: bool = False  # whether its file holds it without a name
    sequence: int | None = None  # execution order within its rank, where the producer tells it
    dims: str | None = None  # SGLang's names for the axes, such as "t h[tp] d"
    call: "Call | None" = None
    paged: Paged | None = None
    terms: str | None = None  # for a sum over ranks, the type of its terms, which sets its precision
    remark: str | None = None  # how it was put together
    sites: tuple[Site, ...] = ()  # the attention calls that it belongs to; several if it was put together
    part: str = "input"  # of those: "input", "out" or "lse"
    # Pairing sets these on A's side. They broadcast against the tensor.
    tokens: np.ndarray | None = None  # the number of each row's token; -1 for a row that is left out
    left_out: np.ndarray | None = None  # True for padding, and for rows that B has no counterpart for

    @property
    def shape(self) -> Shape:
        return () if isinstance(self.value, str) else self.value.shape

    @property
    def dtype(self) -> str:
        return "text" if isinstance(self.value, str) else self.value.dtype

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOATS

    def load(self) -> Tensor:
        assert isinstance(self.value, Lazy)
        return self.value.load()

    def raw(self) -> np.ndarray:
        return self.load().raw

    def numbers(self) -> np.ndarray:
        return self.load().numbers()


@dataclass(eq=False)
class Call:
    """A logged call of a library function."""

    name: str
    function: str
    arguments: dict[str, Any] = field(default_factory=dict)  # those that are not tensors, by parameter name
    tensors: dict[str, Lazy] = field(default_factory=dict)  # inputs by parameter name, and results
    constructor: "Call | None" = None
    plan: "Call | None" = None
    captured: bool = False  # in a CUDA graph
    cut_short: bool = False  # some of its tensors were logged only as text, and not in full


@dataclass(frozen=True)
class DumpProblem:
    """Something that could not be compared, which makes the verdict "error"."""

    side: Side | None
    file: str
    cause: str
    key: Key | None = None


@dataclass
class Dump:
    root: str
    side: Side
    entries: list[Entry] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    sites: list[Site] = field(default_factory=list)
    problems: list[DumpProblem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    first_step: int = 0  # where the producer starts counting
    world_size: int | None = None
    followed: bool = False  # its modules were fed another run's values

    @property
    def label(self) -> str:
        return "the baseline" if self.side == "baseline" else self.side.upper()
