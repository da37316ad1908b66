"""What a backend is: the calls it answers, and the contract that it is held to.

A kernel is a function `f(batch)`, or a class:

    class Mine:
        contract = Contract(...)          # on the class or the instance; or use @backend(...)
        version = "1.2"                   # optional
        def __init__(self, device): ...   # `device` is optional; may raise Unavailable
        def plan(self, batch): ...        # optional; may use shapes, options and the page table; no values
        def run(self, batch): ...         # out, or (out, lse); may accept out= and workspace=
        def append(self, batch): ...      # optional; stores k_new and v_new in the cache; needs no plan
        def capture(self, batch, capacity): ...  # optional; returns replay(batch), which answers like run
        def merge_parts(self, batch, outs, lses): ...  # optional; its results over disjoint keys, stacked

`capture` sizes static buffers by `capacity`, plans the batch and captures a graph. Its `replay` plans again,
refills the buffers and replays, without capturing again. Later batches have other lengths and another size,
but the same settings, cache memory and sinks. Plain plans and runs may come between replays.

One instance serves case after case, and one plan may serve several runs. `out` is [queries, q_heads, v_dim]
in `batch.out_dtype`, and `lse` is [queries, q_heads]. Any call may raise Unsupported.
A class with `append` and no `run` is a cache writer, and only that is checked.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, TypeVar, get_args

import torch

from checksame.attention import OPTIONAL, REGISTERED
from checksame.attention.formats.packed import PackedCache
from checksame.errors import CaseError, ChecksameError
from checksame.problem import Case
from checksame.problem.case import FEATURE_NAMES
from checksame.reference import Precision
from checksame.spelling import suggestion

_Kernel = TypeVar("_Kernel")
_Class = TypeVar("_Class", bound=type)

CACHE_FORMATS = tuple(kind.name for kind in OPTIONAL if issubclass(kind, PackedCache))
_MLA_OPTIONS = tuple(kind.name for kind in OPTIONAL if "mla" in kind.kinds)
_PAGED_UNLESS_LISTED = {kind.name for kind in OPTIONAL if not kind.in_mla}
_NAME_LISTS = ("mla_options", "cache_formats", "requires")


class _FromFlags(tuple[str, ...]):
    """A list of cache formats that was read off a contract's flags, not given by a user."""


class Unsupported(Exception):
    """The backend declines this case. The message says why."""


class Unavailable(Exception):
    """The backend cannot run here at all. The message says why."""


@dataclass(frozen=True)
class Capacity:
    """The largest batch that a captured graph must serve."""

    requests: int
    tokens: int
    pages: int  # entries of kv_indices


def _with_feature_flags(cls: _Class) -> _Class:
    """Append a field, off by default, for each registered feature that the class does not list itself."""
    for kind in REGISTERED:
        for flag in [name for name in (kind.name, *kind.more_flags) if name not in cls.__annotations__]:
            cls.__annotations__ = {**cls.__annotations__, flag: Any if kind.from_backend else bool}
            setattr(cls, flag, None if kind.from_backend else False)
    return cls


@dataclass(frozen=True)
@_with_feature_flags
class Contract:
    """What a backend serves and promises. The defaults are what an undecorated function is taken to do."""

    dtypes: Collection[str] = ("fp16", "bf16")
    head_dims: Collection[int | tuple[int, int]] = (64, 128)  # a pair is (QK, V); not for MLA
    page_sizes: Collection[int] | None = None  # None: any
    page_multiple: int = 1
    groups: Collection[int] | None = None  # query heads for each KV head; None: any; not for MLA
    declines: Callable[[Case], str | None] | None = None  # any other limit: gives the reason, or None

    # One for each name in Case.features. The flags of features that are not listed follow all other fields.
    paged: bool = True
    mla: bool = False
    causal: bool = True
    non_causal: bool = True
    prefill: bool = True  # more than one query in a request
    no_queries: bool = False  # a request with 0 queries
    no_keys: bool = False  # a request with 0 keys
    more_queries_than_keys: bool = False
    window: bool = False
    soft_cap: bool = False
    sinks: bool = False
    rope: bool = False
    fp8_cache: bool = False
    fp8_out: bool = False
    nhd: bool = True
    hnd: bool = False
    pointers: bool = False
    strided: bool = True  # q and the caches may be views; the last stride is always 1
    nan_slots: bool = True  # slots that no request owns may hold NaN or infinity

    freed_pages: bool = False  # whole pages left of every row's window count as unused
    # Of the scores; or a function of the case that gives it. "fp8" applies only on a quantised cache.
    precision: Any = "fp32"
    lse_base: Literal["e", "2"] = "e"
    empty_lse: float | None = -math.inf  # of a row that sees no key; None: anything
    empty_out: float | None = 0.0  # likewise its output
    # Where the bits of a request's output stay the same.
    same_bits: Collection[Literal["rerun", "pages", "twins", "batch", "chunks"]] = ()
    workspace_bytes: int = 2**27  # of the uint8 tensor for a `plan` or `run` that accepts workspace=
    zeroed_workspace: bool = False  # it needs that tensor to start as zeros, and keeps it fit for itself
    emulated: bool = False  # GPU code on a CPU, and labelled so in reports
    lse_sinks: bool = True  # the LSE counts the sinks; if not, it is over the keys alone
    padded_q: bool = False  # q may have rows past qo_indptr[-1], as under a CUDA graph
    unaligned: bool = False  # q, the caches and `out` may start at addresses that are no multiple of 16
    idle_batches: bool = False  # a batch may have no query at all, as on an idle data-parallel rank
    mla_dims: Collection[tuple[int, int]] = ((576, 512),)  # the widths of K, and of its first part that is V
    mla_options: Collection[str] = ()  # flags above, such as "sinks", that hold in MLA too, or there alone
    cache_formats: Collection[str] = ()  # packed formats; each name is also a flag
    requires: Collection[str | tuple[str, ...]] = ()  # flags that every case must need; of a tuple, any one
    equal_queries: bool = False  # all requests of a batch must have the same number of queries

    if TYPE_CHECKING:  # a type checker cannot see the appended flags

        def __init__(self, *fields: Any, **named_fields: Any) -> None: ...
        def __getattr__(self, name: str) -> Any: ...

    def __post_init__(self) -> None:
        for name in ("dtypes", "head_dims", "page_sizes", "groups", "same_bits", *_NAME_LISTS):
            if isinstance(getattr(self, name), str | int | torch.dtype):
                object.__setattr__(self, name, (getattr(self, name),))
        for kind in REGISTERED:
            if kind.from_backend and (value := getattr(self, kind.name)):
                object.__setattr__(self, kind.name, kind.convert(kind.name, value))
        spelled = (str(dtype).lower().removeprefix("torch.") for dtype in self.dtypes)
        short = {"float16": "fp16", "half": "fp16", "bfloat16": "bf16", "float32": "fp32"}
        object.__setattr__(self, "dtypes", tuple(short.get(name, name) for name in spelled))
        object.__setattr__(self, "lse_base", "e" if self.lse_base == math.e else str(self.lse_base))
        for name, given, allowed in (
            ("dtypes", self.dtypes, ("fp16", "bf16", "fp32")),
            ("precision", [] if callable(self.precision) else [self.precision], get_args(Precision)),
            ("mla_options", self.mla_options, _MLA_OPTIONS),
            ("cache_formats", self.cache_formats, CACHE_FORMATS),
            ("requires", [name for names in self.required for name in names], FEATURE_NAMES),
            ("lse_base", [self.lse_base], ("e", "2")),
            ("same_bits", self.same_bits, ("rerun", "pages", "twins", "batch", "chunks")),
        ):
            if wrong := [value for value in given if value not in allowed]:
                raise ChecksameError(f"a backend's {name} may be {', '.join(allowed)}; not {wrong[0]!r}")
        self._settle_formats()
        pairs = all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in self.mla_dims)
        if not pairs:
            raise ChecksameError(
                f"a backend's mla_dims are pairs such as ((576, 512),); not {self.mla_dims!r}"
            )
        object.__setattr__(self, "mla_dims", tuple(map(tuple, self.mla_dims)))

    def _settle_formats(self) -> None:
        """Make `cache_formats` and the formats' flags agree. In a copy of a contract, the flags decide."""
        if not isinstance(self.cache_formats, _FromFlags):
            for name in self.cache_formats:
                object.__setattr__(self, name, True)
        object.__setattr__(self, "cache_formats", _FromFlags(n for n in CACHE_FORMATS if getattr(self, n)))

    @property
    def required(self) -> list[tuple[str, ...]]:
        """`requires`, with each entry as a tuple of alternatives."""
        return [(names,) if isinstance(names, str) else tuple(names) for names in self.requires]

    def declares(self, flag: str, kind: str = "paged") -> bool:
        """Return whether the backend has a flag of `Case.features` for this kind of case."""
        if kind == "mla" and flag in self.mla_options:
            return True
        return bool(getattr(self, flag)) and not (kind == "mla" and flag in _PAGED_UNLESS_LISTED)

    def precision_for(self, case: Case) -> Precision:
        """Return the precision class that the backend is held to on this case."""
        declared = self.precision(case) if callable(self.precision) else self.precision
        if declared not in get_args(Precision):
            raise ChecksameError(
                f"a backend's precision may be {', '.join(get_args(Precision))}; not {declared!r}"
            )
        return "fp32" if declared == "fp8" and not case.attention.cache.quantised else declared

    def for_case(self, case: Case) -> "Contract":
        """Return the contract with the precision that holds on this case."""
        precision = self.precision_for(case)
        if precision != self.precision and precision not in self._by_precision:
            self._by_precision[precision] = replace(self, precision=precision)
        return self._by_precision.get(precision, self)

    @cached_property
    def _by_precision(self) -> dict[Precision, "Contract"]:
        return {}

    @cached_property
    def dim_pairs(self) -> list[tuple[int, int]]:
        return [(dim, dim) if isinstance(dim, int) else (dim[0], dim[1]) for dim in self.head_dims]

    def serves_page_size(self, size: int) -> bool:
        return size % self.page_multiple == 0 and (self.page_sizes is None or size in self.page_sizes)

    @cached_property
    def own_features(self) -> dict[str, Any]:
        """The case keys that the backend sets in every case, such as its `mask_mod`."""
        return {k.name: value for k in REGISTERED if k.from_backend and (value := getattr(self, k.name))}

    def applied_to(self, case: Case) -> Case:
        """Return the case as this backend computes it: with its `own_features`."""
        return replace(case, **self.own_features) if self.own_features else case

    def refusal(self, case: Case) -> str | None:
        """Return why the case lies outside the contract, or None."""
        if case.steps:
            return next(filter(None, map(self.refusal, case.calls)), None)
        if missing := sorted(name for name in case.features if not self.declares(name, case.kind)):
            as_mla = self.mla and case.kind == "mla" and {*missing} <= _PAGED_UNLESS_LISTED
            where = " in mla_options" if as_mla else ""
            return f"does not declare {', '.join(missing)}{where}"
        for names in self.required:
            if case.features.isdisjoint(names):
                return f"serves only cases with {' or '.join(names)}"
        for name, own in self.own_features.items():
            if getattr(case, name) not in ("", own):
                return f"declares the {name} {own}, not {getattr(case, name)}"
        try:
            self.applied_to(case)
        except CaseError as error:
            return str(error)
        if self.equal_queries and len(set(case.qo_lens)) > 1:
            return "needs the same number of queries in every request"
        if case.freed_pages and not self.freed_pages:
            return "does not declare freed_pages"
        if case.dtype not in self.dtypes:
            return f"does not declare {case.dtype}"
        if not self.serves_page_size(case.page_size):
            return f"does not declare page size {case.page_size}"
        if case.kind == "paged" and (case.qk_dim, case.v_dim) not in self.dim_pairs:
            return f"does not declare head dim {case.qk_dim}" + (f"/{case.v_dim}" if case.v_head_dim else "")
        widths = [*self.mla_dims, *(feature.mla_dims for feature in case.attention.features)]
        if case.kind == "mla" and (case.qk_dim, case.v_dim) not in widths:  # a format brings its own
            return f"does not declare ({case.qk_dim}, {case.v_dim}) in mla_dims"
        if case.kind == "paged" and self.groups is not None and case.group not in self.groups:
            return f"does not declare groups of {case.group}"
        return self.declines(case) if self.declines else None


def backend(kernel: Any = None, /, **declared: Any) -> Any:
    """Decorates a function or class with the fields of `Contract` in which it differs from the default."""
    known = [item.name for item in fields(Contract)]
    for name in declared:
        if name not in known:
            raise ChecksameError(f"@checksame.backend has no argument {name!r}{suggestion(name, known)}")
    contract = Contract(**declared)
    for kind in OPTIONAL:
        if contract.declares(kind.name, "mla") and "paged" not in kind.kinds and not contract.mla:
            raise ChecksameError(
                f"{kind.name} is a form of MLA: declare mla=True, and paged=False if it is all"
            )

    def declare(target: _Kernel) -> _Kernel:
        target.contract = contract  # type: ignore[attr-defined]
        return target

    return declare if kernel is None else declare(kernel)


@dataclass(frozen=True)
class BuiltIn:
    """A value of `checksame.backends.adapters.BUILT_IN`, a dict by name, in the order of reports.

    A name that is no key, but starts some ("flashinfer" for "flashinfer-fa2"), stands for all of those.
    """

    target: str  # "module:Class", imported only when asked for; an ImportError makes it unavailable
    options: Mapping[str, Any] = field(default_factory=dict)  # for the constructor, beside `device`
    summary: str = ""
    default: bool = True  # runs when no backend is named
