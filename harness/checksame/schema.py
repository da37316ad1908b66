"""Reads TOML files, and checks their tables against the annotations of dataclasses. Imports no torch.

Case files, known faults and settings all go through here, so they forgive the same things: letter case and
`-` or `_` in keys, one item for a list of one, and `true` for a nested table with all its defaults.
"""

import json
import tomllib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from checksame.errors import ChecksameError
from checksame.spelling import suggestion

FORMAT = 1
_MAX_FILE_BYTES = 2**26
_MAX_DEPTH = 32
_TYPE_NAMES = {
    int: ("a whole number", "whole numbers"),
    float: ("a number", "numbers"),
    bool: ("true or false", "booleans"),
    str: ("a string", "strings"),
}


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ChecksameError(f"cannot read {path}: {error.strerror}") from error
    if len(data) > _MAX_FILE_BYTES:
        raise ChecksameError(f"{path} is larger than {_MAX_FILE_BYTES >> 20} MiB")
    return data.decode(json.detect_encoding(data), errors="replace")


def parse_toml(text: str, path: Path) -> dict[str, Any]:
    too_deep = ChecksameError(f"{path} nests lists or tables more than {_MAX_DEPTH} deep")
    try:
        document = tomllib.loads(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ChecksameError(f"{path} is not valid TOML: {error}") from error
    level: list[Any] = [document]
    for _ in range(_MAX_DEPTH):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
    if level:
        raise too_deep
    return document


def read_toml(path: Path) -> dict[str, Any]:
    """Read a file in one of checksame's formats. Its `format` key is checked and removed."""
    document = Schema(lambda message: ChecksameError(f"{path}: {message}")).plain_keys(
        parse_toml(read_text(path), path)
    )
    version = document.pop("format", FORMAT)
    if type(version) is not int or not 1 <= version <= FORMAT:
        raise ChecksameError(f"{path} has format {version!r}; this checksame reads format {FORMAT}")
    return document


@dataclass(frozen=True)
class Rule:
    """A condition on a value, used as `Annotated[int, Rule("a whole number from 1 up", ...)]`."""

    wanted: str
    holds: Callable[[Any], bool]


class _WrongType(Exception):
    """A value does not have the type asked for. It may still fit another member of a union."""


@dataclass(frozen=True)
class Schema:
    """Turns TOML tables into the fields of dataclasses. `path` is a table's place, such as "steps[2]"."""

    error: Callable[[str], Exception] = ChecksameError
    # For keys with a syntax of their own, at any depth: reader(value, path) gives the field's value.
    readers: Mapping[str, Callable[[Any, str], Any]] = field(default_factory=dict)
    synonyms: Mapping[str, str] = field(default_factory=dict)  # other spellings of a Literal's choices

    def plain_keys(self, table: Mapping[str, Any]) -> dict[str, Any]:
        """Return the table with its keys in lower case, and `_` for `-`."""
        plain: dict[str, Any] = {}
        for key, value in table.items():
            if (name := key.lower().replace("-", "_")) in plain:
                raise self.error(f"{name} is given twice")
            plain[name] = value
        return plain

    def fields(self, record: Any, table: Mapping[str, Any], path: str = "") -> dict[str, Any]:
        """Check and convert the table's entries. Fields that the table leaves out are not returned."""
        hints, required = _declared(record)
        table, values = self.plain_keys(table), {}
        for key, value in table.items():
            if key not in hints:
                where = f"{path} has" if path else "there is"
                raise self.error(f"{where} no key {key!r}{suggestion(key, hints)}")
            place = f"{path}.{key}" if path else key
            reader = self.readers.get(key)
            values[key] = reader(value, place) if reader else self.value(value, hints[key], place)
        if missing := [key for key in required if key not in table]:
            raise self.error(f"{path or 'the table'} needs the key {missing[0]!r}")
        return values

    def value(self, value: Any, hint: Any, path: str) -> Any:
        """Convert one value to the type `hint`: lists become tuples, and tables dataclasses."""
        try:
            return self._convert(value, hint, path)
        except _WrongType:
            raise self.error(f"{path} must be {_wanted(hint)}, not {value!r:.200}") from None

    def _convert(self, value: Any, hint: Any, path: str) -> Any:
        origin, args = get_origin(hint), get_args(hint)
        if type(value) is int and value.bit_length() > 64:
            raise self.error(f"{path} is too large: TOML's integers have 64 bits")
        if origin is Annotated:
            if args[1].holds(value := self._convert(value, args[0], path)):
                return value
        elif origin is Literal:
            return self._choice(value, args, path)
        elif origin in (Union, UnionType):
            if value is False and NoneType in args and any(map(is_dataclass, args)):
                return None
            for member in args:
                with suppress(_WrongType):
                    return self._convert(value, member, path)
        elif origin is tuple:
            items = value if isinstance(value, list | tuple) else [value]
            hints = args[:1] * len(items) if args[-1] is ... else args
            if len(hints) == len(items):
                return tuple(self._convert(item, hints[i], f"{path}[{i}]") for i, item in enumerate(items))
        elif type(value) is hint:
            return value
        elif is_dataclass(hint) and isinstance(hint, type) and (value is True or isinstance(value, dict)):
            return hint(**self.fields(hint, {} if value is True else value, path))
        elif hint is float and type(value) is int:
            return float(value)
        raise _WrongType

    def _choice(self, value: Any, choices: tuple[str, ...], path: str) -> str:
        if not isinstance(value, str):
            raise _WrongType
        word = value.strip().lower().removeprefix("torch.")
        word = self.synonyms.get(word, word)
        for choice in choices:
            if choice.lower() == word:
                return choice
        raise self.error(f"{path} cannot be {value!r}{suggestion(word, choices)}")


@cache
def _declared(record: Any) -> tuple[dict[str, Any], list[str]]:
    """Return the type of each key, and the required keys. A field with `compare=False` is not a key."""
    hints = get_type_hints(record, include_extras=True)
    keys = [item for item in fields(record) if item.init and item.compare]
    required = [item.name for item in keys if item.default is item.default_factory is MISSING]
    return {item.name: hints[item.name] for item in keys}, required


def _wanted(hint: Any, plural: bool = False) -> str:
    """Describe a type in words, for an error message."""
    origin, args = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return _wanted(args[0], plural) if plural else args[1].wanted
    if origin is Literal:
        return " or ".join(args)
    if origin in (Union, UnionType):
        return ", or ".join(_wanted(member, plural) for member in args if member is not NoneType)
    if origin is tuple:
        count = "" if args[-1] is ... else f"{len(args)} "
        return f"{'lists' if plural else 'a list'} of {count}{_wanted(args[0], plural=True)}"
    return _TYPE_NAMES.get(hint, ("a table", "tables"))[plural]
