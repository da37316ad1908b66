"""The table `[tool.checksame]` of the user's pyproject.toml. Reading a valid one imports no torch."""

import codecs
import math
import os
import tomllib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from checksame.errors import ChecksameError

PROFILES = ("quick", "nightly")


@dataclass(frozen=True)
class _Kind:
    wanted: str
    holds: Callable[[Any], bool]
    several: bool = False  # a list of words, or one word for a list of one


def _whole(least: int) -> _Kind:
    return _Kind(f"a whole number from {least} up", lambda value: type(value) is int and value >= least)


_FLAG = _Kind("true or false", lambda value: type(value) is bool)
_TEXT = _Kind("a string", lambda value: type(value) is str and bool(value.strip()))
_SECONDS = _Kind("a positive number of seconds", lambda v: type(v) in (int, float) and 0 < v <= math.inf)
_NAMES = _Kind("a list of strings", _TEXT.holds, several=True)
_SIZES = _Kind("a list of sizes", lambda value: type(value) in (int, str), several=True)

# How long to fuzz. At the top it is for `checksame fuzz`; in a profile's table, for each test.
_BUDGET = {
    "time": _SECONDS,
    "examples": _whole(1),
    "seed": _whole(0),
    "shrink_time": _Kind("0 or more seconds", lambda value: type(value) in (int, float) and value >= 0),
    "max_findings": _whole(1),
}
_KEYS = {
    **dict.fromkeys(("backends", "cases", "known", "dtype", "options", "without"), _NAMES),
    **dict.fromkeys(("strict", "no_known", "full", "in_process", "require"), _FLAG),
    **dict.fromkeys(("device", "save"), _TEXT),
    **dict.fromkeys(("head_dim", "page_size"), _SIZES),
    **_BUDGET,
    "timeout": _SECONDS,
    "options_at_once": _whole(0),
    "max_keys": _whole(1),
    "jobs": _whole(1),
    "profile": _Kind(" or ".join(PROFILES), lambda value: str(value).lower() in PROFILES),
    **dict.fromkeys(PROFILES, _Kind("a table", lambda value: isinstance(value, dict))),
}


@dataclass(frozen=True)
class Settings:
    """Paths in `values` are as written: relative to `folder`."""

    folder: Path = Path()
    values: Mapping[str, Any] = field(default_factory=dict)

    def get(self, key: str, default: Any = None) -> Any:
        """With paths as seen from the working directory."""
        if (value := self.values.get(key)) is None:
            return default
        match key:
            case "backends":
                return [self.backend(spec) for spec in value]
            case "cases":
                return [self._case(word) for word in value]
            case "known":
                return [self._path(name) for name in value]
            case "options":
                return value or ["none"]
            case "save":
                return self._path(value)
        return value

    def backend(self, spec: str) -> str:
        where, _, name = spec.rpartition(":")
        return f"{self._path(where)}:{name}" if where.lower().endswith(".py") else spec

    def _case(self, word: str) -> str:
        path = self._path(word)
        return str(path) if path.exists() or path.suffix.lower() == ".toml" else word

    def _path(self, name: str) -> Path:
        path = Path(name).expanduser()
        return path if path.is_absolute() else Path(os.path.relpath(self.folder / path))


def find_settings(start: Path) -> Settings:
    """Those of the nearest pyproject.toml that has the table, from `start` up to its repository's root."""
    for folder in (start, *start.parents):
        if (found := _read(folder / "pyproject.toml")) is not None:
            return found
        if os.path.exists(folder / ".git"):
            break
    return Settings(start)


def _read(path: Path) -> Settings | None:
    try:
        data = path.read_bytes()
    except OSError:
        return None
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if wide else "utf-8-sig", errors="replace")
    if "checksame" not in text.lower():  # then its faults are none of ours
        return None
    try:
        table: Any = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ChecksameError(f"{path} is not valid TOML: {error}") from error
    for part in ("tool", "checksame"):
        table = {k.lower(): v for k, v in table.items()}.get(part) if isinstance(table, dict) else None
    if table is None:
        return None
    if not isinstance(table, dict):
        raise ChecksameError(f"{path}: tool.checksame must be one table, not {table!r}")
    values = _checked(table, _KEYS, f"{path}, [tool.checksame]")
    for name in values.keys() & PROFILES:
        values[name] = _checked(values[name], _BUDGET, f"{path}, [tool.checksame.{name}]")
    if "profile" in values:
        values["profile"] = values["profile"].lower()
    return Settings(path.parent, values)


def _checked(table: Mapping[str, Any], kinds: Mapping[str, _Kind], where: str) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for written, value in table.items():
        key = written.lower().replace("-", "_")
        if key not in kinds:
            _refuse_key(where, written, kinds)
        if key in values:
            raise ChecksameError(f"{where}: {written} is given twice")
        kind = kinds[key]
        items = value if kind.several and isinstance(value, list) else [value]
        if not all(map(kind.holds, items)):
            raise ChecksameError(f"{where}: {written} must be {kind.wanted}, not {value!r}")
        if kind.several:
            values[key] = [str(item).strip() for item in items]
        else:
            values[key] = value.strip() if isinstance(value, str) else value
    return values


def _refuse_key(where: str, key: str, known: Iterable[str]) -> NoReturn:
    from checksame.problem.spelling import suggestion  # which imports torch

    hint = suggestion(key, [name.replace("_", "-") for name in known])
    raise ChecksameError(f"{where} has no key {key!r}{hint}")
