"""A Case: everything that decides one attention call, as a small frozen value."""

import copy
import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, TypeVar, get_args

from checksame.attention import OPTIONAL, REGISTERED, Attention, Feature, Shape
from checksame.attention.building import features_in, validate
from checksame.attention.formats.packed import PackedCache
from checksame.attention.rotation import Rope, check_rope
from checksame.basics.tensors import INT32_MAX
from checksame.errors import CaseError, require
from checksame.problem.parts import Request, Serving, Step, numbered

__all__ = ["FEATURE_NAMES", "OPTION_NAMES", "Case", "CaseError", "Request", "Rope", "Serving", "Step"]

_Class = TypeVar("_Class", bound=type)

Kind = Literal["paged", "mla"]
DType = Literal["fp16", "bf16", "fp32"]
Layout = Literal["NHD", "HND"]
PageOrder = Literal["consecutive", "reversed", "shuffled", "swapped"]
QueryLayout = Literal["contiguous", "fused", "padded"]
Unused = Literal["zeros", "noise", "large", "inf", "nan"]
Values = Literal[
    "normal", "sharp", "flat", "offset", "outliers", "shifted", "needle", "census", "tally", "level"
]

MLA_LATENT_DIM = 512
MLA_ROPE_DIM = 64

OPTION_NAMES = tuple(kind.name for kind in OPTIONAL)
# The names that Case.features may hold. Each is a field of `Contract`.
FEATURE_NAMES = (
    *("paged", "mla", "non_causal", "prefill", "no_queries", "no_keys", "more_queries_than_keys"),
    *(flag for kind in REGISTERED for flag in (kind.name, *kind.more_flags)),
    *("nhd", "hnd", "pointers", "strided", "nan_slots", "padded_q", "unaligned"),
)

_CHOICES = {
    "kind": Kind,
    "dtype": DType,
    "layout": Layout,
    "page_order": PageOrder,
    "q_layout": QueryLayout,
    "unused": Unused,
    "values": Values,
}
_LEAST = {
    **dict.fromkeys(("q_heads", "kv_heads", "head_dim", "page_size", "layers"), 1),
    **dict.fromkeys(("v_head_dim", "page_gap", "first_page", "page_padding", "layer", "splits"), 0),
    "q_padding": 0,
    "focus": -INT32_MAX,
}
_FOREIGN = {
    "paged": {kind.name for kind in REGISTERED if "paged" not in kind.kinds},
    "mla": {*(kind.name for kind in REGISTERED if "mla" not in kind.kinds), "hnd", "pointers"},
}
_APPENDED: dict[str, type[Feature]] = {}  # the keys that `_with_feature_keys` added, and whose they are


def _with_feature_keys(cls: _Class) -> _Class:
    """Append a field for each key of a registered feature that the class does not list itself."""
    for kind in REGISTERED:
        for key, off in kind.off().items():
            if key not in cls.__annotations__:
                cls.__annotations__ = {**cls.__annotations__, key: kind.key_types()[key]}
                setattr(cls, key, off)
                _APPENDED[key] = kind
    return cls


@dataclass(frozen=True)
@_with_feature_keys
class Case:
    """One attention call with its page layout and its values. docs/cases.md describes each field.

    A 0 in `kv_heads`, `head_dim` or `pools` takes the kind's default. The fields listed here keep their
    order, since programs pass them by position; the keys of other features follow them.
    """

    requests: tuple[Request, ...] = ()  # with `steps`, those of the last one
    name: str = ""
    kind: Kind = "paged"
    q_heads: int = 8
    kv_heads: int = 0
    head_dim: int = 0
    v_head_dim: int = 0  # only where it differs from head_dim; read `v_dim`
    dtype: DType = "fp16"

    causal: bool = True
    sm_scale: float | None = None  # read `scale`
    window_left: int = -1
    logits_soft_cap: float = 0.0
    sinks: bool = False
    rope: Rope | None = None
    fp8_cache: bool = False
    k_scale: float = 1.0
    v_scale: float = 1.0
    fp8_out: bool = False
    out_scale: float = 1.0
    splits: int = 0  # KV splits, for backends that can be told; 0 leaves it to them

    page_size: int = 16
    layout: Layout = "NHD"
    pools: int = 0  # 1: K and V (or ckv and k_pe) are views of one tensor
    page_order: PageOrder = "consecutive"
    page_gap: int = 0  # unused pages after each used one
    first_page: int = 0  # pages below it are allocated, but never written
    page_padding: int = 0  # unused elements after each page
    pointers: bool = False
    layers: int = 1
    layer: int = 0
    q_layout: QueryLayout = "contiguous"
    unused: Unused = "noise"
    freed_pages: bool = False  # whole pages left of every row's window hold `unused` too

    values: Values = "normal"
    focus: int = -1  # the needle's key, or the census's first; negative counts from each request's end
    seed: int = 0
    checks: tuple[str, ...] = ()  # beside those that always run
    steps: tuple[Step, ...] = ()  # a sequence of calls on one pool
    serving: Serving | None = None
    also_on: tuple[str, ...] = ()  # backends that run the case beside the default ones
    tensors: str = ""  # a safetensors file that holds the values; see recorded.py
    strength: float = 1.0  # up to 1: how far the value pattern departs from standard normal values
    after: tuple["Case", ...] = ()  # the backend runs these first, and their results are not judged
    q_padding: int = 0  # rows of q past the last query, which hold `unused`; their output is ignored
    unaligned: bool = False  # q, the pools and the `out=` buffer start one element past an aligned address
    keep_unlisted: bool = False  # with top-k lists, slots that no list names hold their keys, not `unused`

    if TYPE_CHECKING:  # a type checker cannot see the appended fields

        def __getattr__(self, name: str) -> Any: ...

    def __post_init__(self) -> None:
        mla = self.kind == "mla"
        head_dim = self.head_dim or (MLA_LATENT_DIM + MLA_ROPE_DIM if mla else 128)
        settled = {
            "requests": self.steps[-1].requests if self.steps else numbered(self.requests),
            "steps": tuple(self.steps),
            "kv_heads": self.kv_heads or (1 if mla else self.q_heads),
            "head_dim": head_dim,
            "v_head_dim": 0 if self.v_head_dim == (MLA_LATENT_DIM if mla else head_dim) else self.v_head_dim,
            "pools": self.pools or (1 if mla or self.pointers else 2),
            "checks": tuple(self.checks),
            "also_on": tuple(self.also_on),
            "after": tuple(self.after),
            "v_scale": self.k_scale if mla and self.v_scale == 1 else self.v_scale,
        }
        for key, kind in _APPENDED.items():
            if (value := getattr(self, key)) is not kind.off()[key]:
                settled[key] = kind.off()[key] if value is None else kind.convert(key, value)
        for name, value in settled.items():
            object.__setattr__(self, name, value)
        self._validate_fields()
        self._validate_together()

    def _validate_fields(self) -> None:
        require(bool(self.requests), "a case needs at least one request")
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in (allowed := get_args(choices)):
                raise CaseError(f"{name} must be one of {', '.join(allowed)}, not {value!r}")
        for name, least in _LEAST.items():
            value = getattr(self, name)
            require(least <= value <= INT32_MAX, f"{name} must be {least} to 2^31 - 1, not {value}")
        require(0 < self.scale < math.inf, f"sm_scale must be positive and finite, not {self.scale}")
        require(0 < self.strength <= 1, f"strength must be above 0 and at most 1, not {self.strength}")
        plain = not any(case.after or case.tensors for case in self.after)
        require(plain, "a case in `after` has no `after` or `tensors` of its own")
        require(self.splits <= 2**16, f"splits must be at most 65536, not {self.splits}")
        require(self.pools in (1, 2), f"pools must be 1 or 2, not {self.pools}")
        require(0 <= self.seed < 2**63, f"seed must be 0 to 2^63 - 1, not {self.seed}")

    def _validate_together(self) -> None:
        heads = f"q_heads ({self.q_heads}) must be a multiple of kv_heads ({self.kv_heads})"
        require(self.q_heads % self.kv_heads == 0, heads)
        require(self.total_queries > 0, "no request has a query, so there is nothing to compare")
        require(self.layer < self.layers, f"layer {self.layer} is not among {self.layers} layers")
        validate(self._options, self.shape)
        # Beyond this range, a right kernel's fp32 arithmetic overflows.
        for name, value in vars(self).items():
            if type(value) is float and value and not 1e-12 <= abs(value) <= 1e12:
                raise CaseError(f"{name} must be 1e-12 to 1e12, not {value}")
        if foreign := ", ".join(sorted(self.features & _FOREIGN[self.kind])):
            raise CaseError(
                f"an MLA case cannot have {foreign}"
                if self.kind == "mla"
                else f'{foreign} needs kind = "mla"'
            )
        if self.kind == "mla":
            require(self.kv_heads == 1, f"MLA has kv_heads 1, not {self.kv_heads}")
            widths = f"in MLA, V is the first {self.v_dim} channels of K, but head_dim is {self.qk_dim}"
            require(self.v_dim <= self.qk_dim, widths)
            require(self.v_scale == self.k_scale, "an MLA cache has one scale: give k_scale alone")
            require(self.pools == 1 or self.v_dim < self.qk_dim, "MLA without RoPE channels has one pool")
        else:
            require(self.pools == 2 or self.qk_dim == self.v_dim, "one pool needs equal K and V head dims")
        for feature in self._options:
            if dims := feature.mla_dims:
                widths = f"{feature.name} needs head_dim {dims[0]} and v_head_dim {dims[1]}"
                require(dims == (self.qk_dim, self.v_dim), widths)
            require(feature.in_serving or not self.serving, f"a case with {feature.name} cannot have serving")
            if isinstance(feature, PackedCache):
                plain = self.pools == (1 if self.kind == "mla" else 2) and not self.unaligned
                require(plain, f"a cache in {feature.name} has no choice of pools, pointers or unaligned")
        if self.pointers:
            punica = (self.layout, self.pools, self.page_padding, self.first_page) == ("HND", 1, 0, 0)
            require(punica, 'pointers need layout "HND", one pool, and no page_padding or first_page')
        if self.tensors:
            plain = self.values == "normal" and not (self.steps or self.serving)
            plain &= len({r.id for r in self.requests if not r.prefix}) == len(self.requests)
            require(plain, "a case with tensors has no values pattern, steps, serving, twins or prefixes")
            cutting = sorted({"alone", "chunks", "merge", "twins", "capacity"} & set(self.checks))
            require(not cutting, f"a case with tensors cannot have the check {', '.join(cutting)}")
        if self.steps:
            require(not self.pointers, "steps cannot have pointer pages")
            require(not self.values_follow_length, f"in steps, {self.values} values need a focus from 0 up")
        if self.serving:
            require(not self.steps, "a case has either serving or steps, not both")
            require(not (self.rope and self.serving.rope), "RoPE is either fused or in place, not both")
            projected = self.serving.rope or self.serving.bias
            require(self.kind == "paged" or not projected, "an MLA step has no bias and no RoPE")
            if self.serving.rope:
                check_rope(self.serving.rope, self.qk_dim)

    @property
    def shape(self) -> Shape:
        ids = tuple(request.id for request in self.requests)
        return Shape(
            self.qo_lens,
            self.kv_lens,
            self.q_heads,
            self.qk_dim,
            ids,
            self.seed,
            self.group,
            self.causal,
            self.v_dim,
        )

    @cached_property
    def _options(self) -> tuple[Feature, ...]:
        """The features as the fields give them, before generated values are worked out."""
        return features_in(vars(self))

    @cached_property
    def attention(self) -> Attention:
        shape = self.shape
        return Attention(self.scale, tuple(feature.resolve(shape) for feature in self._options))

    def edit(self, **changes: Any) -> "Case":
        """Like `dataclasses.replace`, but values listed for each request or head follow the new shape."""
        shaped = [feature for feature in self._options if type(feature).fit is not Feature.fit]
        if not shaped:
            return replace(self, **changes)
        new = replace(self, **{**changes, **_switched_off(shaped)}).shape
        fitted = {key: v for feature in shaped for key, v in feature.fit(self.shape, new).settings().items()}
        return replace(self, **{**fitted, **changes})

    def private_copy(self) -> "Case":
        """Return an equal case with an `attention` of its own, which a kernel may be given."""
        other = copy.copy(self)
        vars(other)["attention"] = Attention(self.scale, tuple(map(copy.copy, self.attention.features)))
        return other

    def without(self, *features: Feature) -> "Case":
        return replace(self, **_switched_off(features))

    @property
    def qk_dim(self) -> int:
        return self.head_dim

    @property
    def v_dim(self) -> int:
        return self.v_head_dim or (MLA_LATENT_DIM if self.kind == "mla" else self.head_dim)

    @property
    def group(self) -> int:
        return self.q_heads // self.kv_heads

    @property
    def scale(self) -> float:
        """The softmax scale. MLA's default is that of its heads before absorption: 192 channels, not 576."""
        if self.sm_scale is not None:
            return self.sm_scale
        return (192 if self.kind == "mla" else self.head_dim) ** -0.5

    @property
    def values_follow_length(self) -> bool:
        """Whether a key's values depend on how many keys follow it, so that no page can be shared."""
        return self.focus < 0 and self.values in ("needle", "census", "tally", "level")

    @cached_property
    def calls(self) -> tuple["Case", ...]:
        """Each step as a case of its own. Empty without steps."""
        return tuple(self.edit(requests=step.requests, steps=()) for step in self.steps)

    @cached_property
    def qo_lens(self) -> tuple[int, ...]:
        return tuple(r.queries for r in self.requests)

    @cached_property
    def kv_lens(self) -> tuple[int, ...]:
        return tuple(r.keys for r in self.requests)

    @property
    def total_queries(self) -> int:
        return sum(self.qo_lens)

    @property
    def total_keys(self) -> int:
        return sum(self.kv_lens)

    @cached_property
    def features(self) -> frozenset[str]:
        """The flags that a backend's contract must have to serve the case."""
        if self.steps:
            return frozenset().union(*(call.features for call in self.calls))
        views = self.q_layout != "contiguous" or self.page_padding > 0
        if not self.pointers:
            views |= self.layers > 1 or (self.kind == "paged" and self.pools == 1)
        present = {
            self.kind: True,
            "non_causal": not self.causal,
            "prefill": max(self.qo_lens) > 1,
            "no_queries": 0 in self.qo_lens,
            "no_keys": 0 in self.kv_lens,
            "more_queries_than_keys": any(r.queries > r.keys > 0 for r in self.requests),
            "nhd": self.layout == "NHD",
            "hnd": self.layout == "HND",
            "pointers": self.pointers,
            "strided": views,
            "nan_slots": self.unused in ("inf", "nan"),
            "padded_q": self.q_padding > 0,
            "unaligned": self.unaligned,
        }
        flags = (flag for feature in self._options for flag in feature.flags)
        return frozenset(name for name, there in present.items() if there).union(flags)


def _switched_off(features: Iterable[Feature]) -> dict[str, Any]:
    return {key: off for feature in features for key, off in feature.off().items()}
