"""The base class of all features: everything that the harness can ask of one."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from enum import Enum, auto
from functools import cache, lru_cache
from typing import Any, ClassVar, Self, get_type_hints

import numpy as np
import torch
from torch import Tensor

from checksame.attention.places import Shape
from checksame.basics.choices import Between
from checksame.basics.tensors import to_device
from checksame.errors import CaseError
from checksame.schema import Schema


class Keeps(Enum):
    """Properties of plain attention that a feature may leave true. A check that needs one asks for it."""

    SPLIT_KEYS = auto()  # attention over two parts of the keys, each run as a request, merges into the whole
    ANY_BATCH = auto()  # a request's result does not depend on its place in the batch
    LONG_SUMS = auto()  # a row still sums over most of its keys, at the output's full precision
    ZERO_SCORES = auto()  # with q = 0, all keys that a row sees have the weight exp(0)
    EQUAL_SCORES = auto()  # keys with equal q . k have equal weights, which sum to 1


@dataclass(frozen=True)
class Mistake:
    """A way to get a feature wrong. It becomes both a hypothesis for explanations and a mutant."""

    name: str  # ends the mutant's name
    summary: str  # completes "a kernel that ..."
    instead: "Feature | None"  # what such a kernel computes in place of the feature
    cause: str = "dropped-option"  # groups findings; for a mask it follows from the keys instead
    first: bool = False  # the kernel applies `instead` before all other score mods


@dataclass(frozen=True)
class Draw:
    """What the fuzzer has already chosen when it draws a feature's values."""

    between: Between
    queries: int  # of the longest request
    keys: int
    q_heads: int
    head_dim: int
    page_size: int
    empty_rows: bool  # the backend declares that it serves rows that see no key
    earlier: Mapping[str, Any] = field(default_factory=dict)  # the case keys of features drawn before
    declares: Callable[[str], bool] = lambda flag: False  # whether the backend has one of `more_flags`


@dataclass(frozen=True)
class Feature:
    """One option of attention.

    Its fields are keys of `Case` and of case files, and their defaults mean that the feature is absent.
    A keyword-only field is no key; it holds what `resolve` or a mistake adds.
    """

    name: ClassVar[str]  # the flag in a contract, and the word in Case.features, --options and known faults
    title: ClassVar[str]  # completes "a kernel that ignores ..."
    # Case keys under which each of its mistakes changes the output of `problem.examples.example_case`.
    example: ClassVar[Mapping[str, Any]]
    keeps: ClassVar[frozenset[Keeps]] = frozenset()
    kinds: ClassVar[tuple[str, ...]] = ("paged", "mla")  # of case that can have it
    in_mla: ClassVar[bool] = False  # its flag covers MLA too; else a contract lists it in `mla_options`
    mla_dims: ClassVar[tuple[int, int] | None] = None  # the only widths that it has, QK and V
    in_serving: ClassVar[bool] = True  # the serving flow can build its calls
    # Contract flags for its rarer forms, beside the flag `name`: top-k's second pool needs `extra_pool`.
    more_flags: ClassVar[tuple[str, ...]] = ()
    excludes: ClassVar[tuple[str, ...]] = ()  # features that no kernel combines it with
    needs_causal: ClassVar[bool | None] = None  # the value of `causal` that it requires, if any
    family: ClassVar[str] = ""  # a case has at most one feature of a family
    from_backend: ClassVar[bool] = False  # the contract gives its value, for every case of that backend
    # For the fuzzer: features that it often goes wrong with, and value patterns that bring out its faults.
    often_with: ClassVar[tuple[str, ...]] = ()
    telling_values: ClassVar[tuple[str, ...]] = ()
    drawn_with: ClassVar[tuple[str, ...]] = ()  # features that it always comes with, if the backend has them
    # Its keys that kernels take at run time. The fuzzer draws them for each layout; the others may compile.
    data_keys: ClassVar[tuple[str, ...]] = ()

    # The feature in a case

    @classmethod
    @cache
    def off(cls) -> Mapping[str, Any]:
        """Return its case keys, each with the value that it has when the feature is absent."""
        return {item.name: item.default for item in fields(cls) if not item.kw_only}

    @classmethod
    @cache
    def key_types(cls) -> Mapping[str, Any]:
        return {key: hint for key, hint in get_type_hints(cls).items() if key in cls.off()}

    @classmethod
    def is_on(cls, keys: Mapping[str, Any]) -> bool:
        """Return whether some case keys switch the feature on. By default its first key does."""
        key, off = next(iter(cls.off().items()))
        return keys.get(key, off) != off

    @property
    def flags(self) -> tuple[str, ...]:
        """The flags that a contract needs for these values."""
        return (self.name,)

    def settings(self) -> dict[str, Any]:
        """Return its case keys with their values."""
        return {key: getattr(self, key) for key in self.off()}

    @classmethod
    def convert(cls, key: str, value: Any) -> Any:
        """Check the type of a key's value, and make it hashable. Lists, arrays and tensors become tuples."""
        plain = value.tolist() if hasattr(value, "tolist") else value
        return Schema(CaseError).value(plain, cls.key_types()[key], key)

    def check(self, shape: Shape) -> None:
        """Raise CaseError unless the values are valid for a call of this shape."""

    @classmethod
    def suits(cls, shape: Shape) -> bool:
        """Return whether a call of this shape can have the feature at all."""
        return True

    def resolve(self, shape: Shape) -> Self:
        """Return the feature with generated values, such as `tree = true`, worked out for this shape."""
        return self

    def fit(self, old: Shape, new: Shape) -> Self:
        """Adapt the values to a case that was derived from this one with other requests or heads."""
        return self

    # The feature in a batch

    @classmethod
    def unused(cls) -> Mapping[str, Any]:
        """Return its attributes of a Batch, each with the value that it has when the feature is absent."""
        return cls.off()

    def given(self, shape: Shape, device: torch.device, flat_mask: Callable[[], Tensor]) -> Mapping[str, Any]:
        """Return its attributes of a Batch. `flat_mask` builds the whole mask in flashinfer's form."""
        return self.settings()

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any], shape: Shape) -> Mapping[str, Any]:
        """Turn a kernel's arguments, named as in `unused`, into case keys. This is the inverse of `given`."""
        return arguments

    # The feature in the reference

    def arrays(self) -> tuple[np.ndarray, ...]:
        """Return the lookup tables that a resolved feature needs, for `tables` to upload."""
        return ()

    def tables(self, device: torch.device) -> tuple[Tensor, ...]:
        return _uploaded(self, device)

    # The feature in the fuzzer and in explanations

    @classmethod
    def draw(cls, draw: Draw) -> Self:
        """Choose values for the feature, favouring those at which kernels go wrong."""
        raise NotImplementedError

    @property
    def reach(self) -> int:
        """The number of keys past which the feature hides some, if any. The fuzzer draws lengths past it."""
        return 0

    @property
    def query_reach(self) -> int:
        """The number of queries in a request past which the feature has an effect."""
        return 0

    def simpler(self, shape: Shape) -> Iterator[Self]:
        """Yield plainer values to try when shrinking. Removing the feature is tried anyway."""
        return iter(())

    def mistakes(self, scale: float) -> Iterator[Mistake]:
        """Yield ways to get the feature wrong, the likeliest first. `scale` is the call's softmax scale."""
        yield Mistake("ignored", f"ignores {self.title}", None)


@lru_cache(maxsize=4)
def _uploaded(feature: Feature, device: torch.device) -> tuple[Tensor, ...]:
    return tuple(to_device(array, device) for array in feature.arrays())
