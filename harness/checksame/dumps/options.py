"""The options of a diff, checked once. `checksame.diff` takes the same ones as the command line."""

import math
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any, Generic, TypeVar

from checksame.dumps.dtypes import float_named
from checksame.dumps.entries import Key
from checksame.errors import ChecksameError

T = TypeVar("T")
PathLike = str | os.PathLike[str]
# One value, "NAME=VALUE" texts, or a mapping from name to value.
Named = str | float | Sequence[str] | Mapping[str, Any] | None


def matches(pattern: str, name: str, file: str = "", children: bool = True) -> bool:
    """Return whether a glob fits a tensor's name, any run of the name's dotted parts, or its file.

    Without `children`, a glob that ends in a wildcard for one character must reach the end of the name,
    but for the index of a tuple's item: `layers.?` is then the layers' own outputs.
    """
    name, parts = f".{name.replace('/', '.')}.", f"*.{pattern.replace('/', '.')}."
    ends = ("*",) if children or not pattern.endswith(("?", "]")) else ("", "[0-9].")
    fits = any(fnmatchcase(name, parts + end) for end in ends)
    return fits or f".{pattern}." in name or fnmatchcase(f"/{file}", f"*/{pattern}")


@dataclass
class ByName(Generic[T]):
    """An option's values. The last that names a tensor wins, and one without a name serves the rest."""

    flag: str
    default: T | None = None
    named: list[tuple[str, T]] = field(default_factory=list)

    def get(self, name: str, file: str = "") -> T | None:
        return next(
            (value for glob, value in reversed(self.named) if matches(glob, name, file)), self.default
        )

    def __bool__(self) -> bool:
        return self.default is not None or bool(self.named)


@dataclass
class Options:
    """See docs/diff.md. Each is the flag of the same name."""

    pattern: str | Sequence[str] = ()
    rename: str | Sequence[str] | Mapping[str, str] = ()
    step_offset: int | None = None
    include: str | Sequence[str] = ()
    exclude: str | Sequence[str] = ()
    layers: str | int | Iterable[int] | None = None
    steps: str | int | Iterable[int] | None = None
    slice: Named = None
    shard: Named = None
    allow_missing: bool = False
    exact: bool = False
    rtol: Named = None
    atol: Named = None
    baseline: PathLike | None = None
    precision: Any = None
    raw_dtype: Any = None
    page_table: PathLike | Mapping[str, Any] | None = None
    page_table_a: PathLike | Mapping[str, Any] | None = None
    page_table_b: PathLike | Mapping[str, Any] | None = None
    cache: str | Sequence[str] = ()
    kv_layout: str | None = None
    details: int = 5
    replay: bool = True
    sm_scale: float | str | None = None
    kv_len: int | str | None = None
    kv_cache: PathLike | Sequence[PathLike] | None = None
    causal: bool = False
    strict: bool = False
    save: PathLike | None = None
    assume: str | Sequence[str] | Mapping[str, Any] = ()
    mapping: PathLike | None = None
    save_mapping: PathLike | None = None

    def __post_init__(self) -> None:
        self.patterns, self.caches = _listed(self.pattern), _listed(self.cache)
        self.includes, self.excludes = _listed(self.include), _listed(self.exclude)
        self.renames = [_rename(old, new) for old, new in _assignments(self.rename)]
        self._layers, self._steps = _ranges("--layers", self.layers), _ranges("--steps", self.steps)
        self.slices = _by_name("--slice", self.slice, _slices)
        self.shards = _by_name("--shard", self.shard, _sharding)
        self.rtols, self.atols = (
            _by_name("--rtol", self.rtol, _tolerance),
            _by_name("--atol", self.atol, _tolerance),
        )
        self.precision = self.precision and float_named(self.precision)
        self.raw_dtype = self.raw_dtype and float_named(self.raw_dtype)
        self.kv_layouts = self.kv_layout.upper().split(",") if self.kv_layout else []
        if len(self.kv_layouts) > 2 or not set(self.kv_layouts) <= {"NHD", "HND"}:
            raise ChecksameError(
                f"--kv-layout is {self.kv_layout!r}; use NHD, HND, or one for each side: NHD,HND"
            )
        self.scale = None if self.sm_scale is None else _scale(self.sm_scale)
        self.assumed = dict(_call_option(name, value) for name, value in _assignments(self.assume))
        self.assumed |= {"causal": True} if self.causal else {}
        self.scale = self.assumed.get("sm_scale", self.scale)
        self.assumed |= {"sm_scale": self.scale} if self.scale else {}
        self.length = None if self.kv_len is None else _length(self.kv_len)
        self.kv_caches = _cache_folders(self.kv_cache)
        self.first_step: int | None = None  # of A, once it has been read
        tolerant = self.rtols.default is not None or self.atols.default is not None
        if self.exact + tolerant + (self.baseline is not None) > 1:
            raise ChecksameError("--exact, --baseline and --rtol/--atol each replace the rule: give only one")

    def selects(self, key: Key, file: str) -> bool:
        included = not self.includes or any(matches(glob, key.name, file) for glob in self.includes)
        return (
            included and not self.rules_out(key, file) and self._layers(key.layer) and self._steps(key.step)
        )

    def has_step(self, step: int | None) -> bool:
        return self._steps(step)

    def rules_out(self, key: Key, file: str) -> bool:
        """Whether nothing inside a file with this key could be selected."""
        outside = (key.layer is not None and not self._layers(key.layer)) or (
            key.step is not None and not self._steps(key.step)
        )
        return outside or any(matches(glob, key.name, file, children=False) for glob in self.excludes)

    def tolerance(self, name: str, file: str) -> tuple[float, float] | None:
        """(rtol, atol), or None where the drift rule judges."""
        rtol, atol = self.rtols.get(name, file), self.atols.get(name, file)
        if rtol is None and atol is None and not self.exact:
            return None
        return rtol or 0.0, atol or 0.0


def _scale(value: float | str) -> float:
    text = str(value).replace(" ", "").lower()
    root = re.fullmatch(r"(\d+)(?:\*\*|\^)\(?-0?\.5\)?|1/sqrt\((\d+)\)", text)
    try:
        scale = int(root[1] or root[2]) ** -0.5 if root else float(text)
    except (ValueError, ArithmeticError):
        scale = math.nan
    if not 0 < scale < math.inf:
        raise ChecksameError(f"--sm-scale has the value {value!r}; it takes a positive number, or 192**-0.5")
    return scale


def _call_option(name: str | None, value: Any) -> tuple[str, Any]:
    """Parse one --assume. It names the scale, or an argument of a feature that is a number or a flag."""
    from checksame.attention.description import (
        UNUSED_ARGUMENTS,  # it imports torch, which a diff may not need
    )

    kinds = {"sm_scale": float} | {k: type(v) for k, v in UNUSED_ARGUMENTS.items() if v is not None}
    if name is None or name not in kinds:
        raise ChecksameError(f"--assume names {name or value!r}; it takes NAME=VALUE, for {', '.join(kinds)}")
    if name == "sm_scale":
        return name, _scale(value)
    kind: Any = kinds[name]
    try:
        parsed = {"true": True, "false": False}[str(value).lower()] if kind is bool else kind(str(value))
    except (KeyError, ValueError):
        parsed = math.nan
    if not math.isfinite(parsed):
        wanted = {bool: "true or false", int: "a whole number", float: "a number"}[kind]
        raise ChecksameError(f"--assume {name} has the value {value!r}; it takes {wanted}")
    return name, parsed


def _length(value: int | str) -> tuple[int, int | None]:
    """Parse --kv-len, N or N@STEP, into the number of keys and the step that has so many."""
    match = re.fullmatch(r"(\d{1,10})(?:@(\d{1,10}))?", str(value).replace(" ", ""))
    if not match or not int(match[1]):
        raise ChecksameError(f"--kv-len has the value {value!r}; it takes a positive N, or N@STEP")
    return int(match[1]), int(match[2]) if match[2] else None


def _cache_folders(value: PathLike | Sequence[PathLike] | None) -> list[str]:
    folders = [os.fspath(path) for path in ([value] if isinstance(value, str | os.PathLike) else value or ())]
    if len(folders) > 2:
        raise ChecksameError("--kv-cache is given once, or once for each side")
    for folder in folders:
        if not os.path.isdir(folder):
            raise ChecksameError(f"--kv-cache needs a folder, and {folder} is none")
    return folders


def _listed(value: str | Iterable[str] | None) -> list[str]:
    return [value] if isinstance(value, str) else list(value or ())


def _assignments(value: Any) -> list[tuple[str | None, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    items = value if isinstance(value, list | tuple) else [] if value is None else [value]
    return [(name or None, text) for name, _, text in (str(item).rpartition("=") for item in items)]


def _by_name(flag: str, value: Named, parse: Callable[[str], T]) -> ByName[T]:
    result: ByName[T] = ByName(flag)
    for name, text in _assignments(value):
        try:
            parsed = parse(str(text).strip())
        except ValueError as error:
            raise ChecksameError(f"{flag} has the value {text!r}; it takes {parse.__doc__}") from error
        if name in (None, "*"):
            result.default = parsed
        else:
            result.named.append((str(name), parsed))
    return result


def _tolerance(text: str) -> float:
    """a number that is not negative, or NAME=NUMBER"""
    if not 0 <= float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def _slices(text: str) -> tuple[Any, ...]:
    """an index such as 1:2,:62 or NAME=...,:64"""
    index: list[Any] = []
    for part in text.removeprefix("[").removesuffix("]").removesuffix(",").split(","):
        if part.strip() == "..." and Ellipsis not in index:
            index.append(Ellipsis)
        elif ":" not in part:
            index.append(
                slice(int(part), int(part) + 1 or None)
            )  # the axis stays, so places keep their meaning
        elif len(bounds := [int(n) if n.strip() else None for n in part.split(":")]) > 3 or bounds[2:] == [0]:
            raise ValueError(text)
        else:
            index.append(slice(*bounds))
    return tuple(index)


def _sharding(text: str) -> int | str:
    """an axis, "sum" or "replica", with or without NAME="""
    return text if text in ("sum", "replica") else int(text)


def _rename(old: str | None, new: str) -> tuple[re.Pattern[str], str]:
    if not old:
        raise ChecksameError(f"--rename has the value {new!r}; it takes OLD=NEW")
    try:
        pattern = re.compile(old)
        pattern.sub(new, "")
    except (re.error, IndexError) as error:
        raise ChecksameError(f"--rename {old}={new} is not a valid regular expression: {error}") from error
    return pattern, new


def _ranges(flag: str, value: str | int | Iterable[int] | None) -> Callable[[int | None], bool]:
    """ "3", "0-5" (both ends), "0:6" (as in Python), "20-", or several of these with commas."""
    if value is None:
        return lambda number: True
    spans: list[tuple[int, float]] = []
    for part in value.split(",") if isinstance(value, str) else [value] if isinstance(value, int) else value:
        match = re.fullmatch(r"(\d*)([-:]?)(\d*)", str(part).replace(" ", ""))
        if not match or not match[0]:
            raise ChecksameError(
                f"{flag} has the value {value!r}; it takes numbers and ranges such as 3,8-11"
            )
        start, mark, stop = match.groups()
        last = int(start) if not mark else int(stop) - (mark == ":") if stop else math.inf
        spans.append((int(start or 0), last))
    return lambda number: number is not None and any(first <= number <= last for first, last in spans)
