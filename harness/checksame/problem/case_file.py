"""Cases as TOML."""

import codecs
import json
import tomllib
import zlib
from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass, replace
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from checksame.errors import ChecksameError
from checksame.problem.case import Case, CaseError, Request, Rope, Serving, Step
from checksame.problem.spelling import suggestion

FORMAT = 1
MAX_REQUESTS = 2**20
_MAX_FILE_BYTES = 2**26
_SYNONYMS = {"float16": "fp16", "half": "fp16", "f16": "fp16", "bfloat16": "bf16", "gqa": "paged"}
_TYPE_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "a string"}


def read_toml(path: Path) -> dict[str, Any]:
    """The document, less its `format`, which is checked. Keys at the top are in lower case."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise ChecksameError(f"{path} is larger than {_MAX_FILE_BYTES >> 20} MiB")
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        document = _plain_keys(
            tomllib.loads(data.decode("utf-16" if wide else "utf-8-sig", errors="replace"))
        )
    except OSError as error:
        raise ChecksameError(f"cannot read {path}: {error.strerror}") from error
    except (tomllib.TOMLDecodeError, CaseError) as error:
        raise ChecksameError(f"{path} is not valid TOML: {error}") from error
    version = document.pop("format", FORMAT)
    if type(version) is not int or not 1 <= version <= FORMAT:
        raise ChecksameError(f"{path} has format {version!r}; this checksame reads format {FORMAT}")
    return document


def read_cases(path: Path) -> list[Case]:
    """One case, or one for each [[case]] table, which take the file's other keys as defaults."""
    shared = read_toml(path)
    parts = shared.pop("case", None)
    stem = str(shared.pop("name", path.stem))
    if parts is None:
        return [_located(path, str(path), {**shared, "name": stem})]
    if not (isinstance(parts, list) and parts and all(isinstance(part, dict) for part in parts)):
        raise CaseError(f"{path}: write each case as a [[case]] table")
    cases = []
    for number, part in enumerate(map(_plain_keys, parts), start=1):
        name = part.get("name", number)
        cases.append(_located(path, f"{path}, case {name}", {**shared, **part, "name": f"{stem}/{name}"}))
    return cases


def _located(path: Path, where: str, table: Mapping[str, Any]) -> Case:
    try:
        case = from_table(table)
        return replace(case, tensors=str(path.absolute().parent / case.tensors)) if case.tensors else case
    except CaseError as error:
        raise CaseError(f"{where}: {error}") from error


def from_table(table: Mapping[str, Any]) -> Case:
    """The inverse of `to_table`, forgiving in letter case and spelling."""
    settings = settings_from_table(table)
    if not settings.keys() & {"requests", "steps"}:
        raise CaseError("a case needs the key 'requests'")
    return Case(**settings)


def settings_from_table(table: Mapping[str, Any]) -> dict[str, Any]:
    """Some fields of a case, each checked on its own."""
    table = _plain_keys(table)
    if "requests" in table:
        table["requests"] = _requests(table["requests"])
    if "steps" in table:
        if "requests" in table:
            raise CaseError("a case has either requests or steps, not both")
        table["steps"] = _steps(table["steps"])
    if "rope" in table:
        table["rope"] = _optional(Rope, table["rope"])
    if "serving" in table:
        table["serving"] = _optional(Serving, table["serving"])
    table |= {key: _names(key, table[key]) for key in ("checks", "also_on") if key in table}
    return _fields(Case, table)


def _optional(record: Any, value: Any) -> Any:
    """`true` stands for the record's defaults."""
    if not isinstance(value, bool | dict):
        raise CaseError(f"{record.__name__.lower()} must be true, false or a table, not {value!r}")
    table = _plain_keys(value) if isinstance(value, dict) else {}
    if "rope" in table:
        table["rope"] = _optional(Rope, table["rope"])
    if "off" in table:
        table["off"] = _names("off", table["off"])
    return None if value is False else _build(record, table)


def _names(key: str, value: Any) -> tuple[str, ...]:
    names = value if isinstance(value, list) else [value]
    return tuple(_typed(key, name, str).lower().replace("_", "-") for name in names)


def _steps(entries: Any) -> tuple[Step, ...]:
    if not (isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)):
        raise CaseError("steps must be a list of tables, such as [{ requests = [[1, 100]], graph = true }]")
    steps = []
    for entry in map(_plain_keys, entries):
        if "requests" in entry:
            entry["requests"] = _requests(entry["requests"])
        free = entry.get("free", [])
        entry["free"] = [_typed("free", id_, int) for id_ in (free if isinstance(free, list) else [free])]
        steps.append(_build(Step, entry))
    return tuple(steps)


def _requests(entries: Any) -> tuple[Request, ...]:
    if not isinstance(entries, list):
        raise CaseError("requests must be a list, such as [{ queries = 1, keys = 100 }]")
    requests: list[Request] = []
    for entry in entries:
        if isinstance(entry, list) and len(entry) == 2:
            entry = {"queries": entry[0], "keys": entry[1]}
        if not isinstance(entry, dict):
            raise CaseError(f"a request is [queries, keys] or {{ queries = 1, keys = 100 }}, not {entry!r}")
        entry = _plain_keys(entry)
        repeat = _typed("repeat", entry.pop("repeat", 1), int)
        if not 1 <= repeat <= MAX_REQUESTS - len(requests):
            raise CaseError(f"repeat must be at least 1, and a case has at most {MAX_REQUESTS} requests")
        requests += [_build(Request, entry)] * repeat
    return tuple(requests)


def _plain_keys(table: Mapping[str, Any]) -> dict[str, Any]:
    plain: dict[str, Any] = {}
    for key, value in table.items():
        name = key.lower().replace("-", "_")
        if name in plain:
            raise CaseError(f"{name} is given twice")
        plain[name] = value
    return plain


_HINTS = {record: get_type_hints(record) for record in (Case, Request, Rope, Serving, Step)}


def _build(record: Any, table: Mapping[str, Any]) -> Any:
    return record(**_fields(record, table))


def _fields(record: Any, table: Mapping[str, Any]) -> dict[str, Any]:
    hints, what = _HINTS[record], record.__name__.lower()
    for key in table:
        if key not in hints:
            raise CaseError(f"a {what} has no key {key!r}{suggestion(key, hints)}")
    for item in fields(record):
        if item.default is MISSING and item.name not in table:
            raise CaseError(f"a {what} needs the key {item.name!r}")
    return {key: _typed(key, value, hints[key]) for key, value in table.items()}


def _typed(key: str, value: Any, hint: Any) -> Any:
    if get_origin(hint) is Literal:
        choices = {choice.lower(): choice for choice in get_args(hint)}
        word = str(value).strip().lower().removeprefix("torch.")
        if (word := _SYNONYMS.get(word, word)) not in choices:
            raise CaseError(f"{key} cannot be {value!r}{suggestion(word, choices.values())}")
        return choices[word]
    if type(None) in get_args(hint):
        hint = get_args(hint)[0]
    if hint is float and type(value) is int:
        return float(value)
    if hint in _TYPE_NAMES and type(value) is not hint:
        raise CaseError(f"{key} must be {_TYPE_NAMES[hint]}, not {value!r}")
    return value


def to_table(case: Case) -> dict[str, Any]:
    """The shape of the case, and whichever other fields differ from their defaults. Also valid as JSON."""
    always = ("q_heads", "dtype", "causal", "page_size")
    table = {name: getattr(case, name) for name in always} | _changed(case)
    if case.pools == (1 if case.kind == "mla" or case.pointers else 2):
        del table["pools"]
    del table["requests"]
    table.pop("steps", None)
    table = {item.name: table[item.name] for item in fields(Case) if item.name in table}
    if case.steps:
        steps = [_changed(step) | {"requests": _request_tables(step.requests)} for step in case.steps]
        return table | {"steps": steps}
    return table | {"requests": _request_tables(case.requests)}


def _request_tables(requests: tuple[Request, ...]) -> list[dict[str, Any]]:
    tables = [_changed(request) for request in requests]
    for place, table in enumerate(tables):
        if table["id"] == place:
            del table["id"]
    return tables


def _changed(record: Any) -> dict[str, Any]:
    table = {}
    for item in fields(record):
        value = getattr(record, item.name)
        if value != item.default:
            table[item.name] = _changed(value) if is_dataclass(value) else value
    return {key: list(value) if isinstance(value, tuple) else value for key, value in table.items()}


def to_toml(case: Case) -> str:
    table = to_table(case)
    listed = "steps" if case.steps else "requests"
    entries = "".join(f"  {_toml(entry)},\n" for entry in table.pop(listed))
    lines = "".join(f"{key} = {_toml(value)}\n" for key, value in table.items())
    return f"format = {FORMAT}\n{lines}{listed} = [\n{entries}]\n"


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def digest(case: Case) -> str:
    """A short name for a case's content."""
    return f"{zlib.crc32(to_toml(case).encode(errors='replace')):08x}"
