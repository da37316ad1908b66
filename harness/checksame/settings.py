"""Reads the table `[tool.checksame]` of the user's pyproject.toml. Imports no torch."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from checksame.errors import ChecksameError
from checksame.schema import Rule, Schema, parse_toml, read_text

_Profile = Literal["quick", "nightly"]
PROFILES = get_args(_Profile)

_Count = Annotated[int, Rule("a whole number from 1 up", lambda value: value >= 1)]
_Whole = Annotated[int, Rule("a whole number from 0 up", lambda value: value >= 0)]
_Seconds = Annotated[float, Rule("a positive number of seconds", lambda value: value > 0)]
_Text = Annotated[str, Rule("a string that is not empty", lambda value: bool(value.strip()))]


@dataclass
class _Budget:
    """The settings for how long to fuzz.

    At the top of `[tool.checksame]` they apply to `checksame fuzz`; in a profile's table, to each test.
    """

    time: _Seconds | None = None
    examples: _Count | None = None
    seed: _Whole | None = None
    shrink_time: Annotated[float, Rule("0 or more seconds", lambda value: value >= 0)] | None = None
    max_findings: _Count | None = None


@dataclass
class _Table(_Budget):
    """The keys and their types. A key that is left out takes its command's default, not the one here."""

    backends: tuple[_Text, ...] = ()
    cases: tuple[_Text, ...] = ()
    known: tuple[_Text, ...] = ()
    dtype: tuple[_Text, ...] = ()
    options: tuple[_Text, ...] = ()
    without: tuple[_Text, ...] = ()
    head_dim: tuple[int | str, ...] = ()
    page_size: tuple[int | str, ...] = ()
    heads: tuple[int | str, ...] = ()
    window: tuple[int | str, ...] = ()
    set: tuple[_Text, ...] = ()
    strict: bool = False
    no_known: bool = False
    full: bool = False
    in_process: bool = False
    require: bool = False
    device: _Text | None = None
    save: _Text | None = None
    timeout: _Seconds | None = None
    options_at_once: _Whole | None = None
    max_keys: _Count | None = None
    max_queries: _Count | None = None
    jobs: _Count | None = None
    profile: _Profile | None = None
    quick: _Budget | None = None
    nightly: _Budget | None = None


@dataclass(frozen=True)
class Settings:
    """The table's values. Paths in `values` are as written, which is relative to `folder`."""

    folder: Path = Path()
    values: Mapping[str, Any] = field(default_factory=dict)

    def get(self, key: str, default: Any = None) -> Any:
        """Return a setting, with its paths made relative to the working directory."""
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
    """Read the nearest pyproject.toml that has the table, from `start` up to its repository's root."""
    for folder in (start, *start.parents):
        if (found := _read(folder / "pyproject.toml")) is not None:
            return found
        if os.path.exists(folder / ".git"):
            break
    return Settings(start)


def _read(path: Path) -> Settings | None:
    text = read_text(path) if os.access(path, os.R_OK) and path.is_file() else ""
    if "checksame" not in text.lower():  # another project's file need not be valid
        return None
    table: Any = parse_toml(text, path)
    for part in ("tool", "checksame"):
        table = {k.lower(): v for k, v in table.items()}.get(part) if isinstance(table, dict) else None
    if table is None:
        return None
    if not isinstance(table, dict):
        raise ChecksameError(f"{path}: tool.checksame must be one table, not {table!r}")
    schema = Schema(lambda message: ChecksameError(f"{path}: {message}"))
    values = schema.fields(_Table, table, "tool.checksame")
    return Settings(path.parent, {key: _as_flag(value) for key, value in values.items()})


def _as_flag(value: Any) -> Any:
    """Give a value the form that its command-line flag would have."""
    if isinstance(value, _Budget):
        return {key: item for key, item in asdict(value).items() if item is not None}
    if isinstance(value, tuple):
        return [str(item).strip() for item in value]
    return value.strip() if isinstance(value, str) else value
