"""Cases as TOML."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

from checksame.problem.case import Case, CaseError, Request
from checksame.schema import FORMAT, Schema, read_toml

MAX_REQUESTS = 2**20  # in a case
MAX_CASES, MAX_ITEMS = 10_000, 2**21  # in a file


def read_cases(path: Path) -> list[Case]:
    """Read a file's one case, or one for each [[case]] table, with the other keys as defaults."""
    shared = read_toml(path)
    parts = shared.pop("case", None)
    stem = str(shared.pop("name", path.stem))
    tables = [(str(path), {**shared, "name": stem})]
    if parts is not None:
        if not (isinstance(parts, list) and parts and all(isinstance(part, dict) for part in parts)):
            raise CaseError(f"{path}: write each case as a [[case]] table")
        if len(parts) > MAX_CASES:
            raise CaseError(f"{path} has {len(parts):,} cases; a file may have {MAX_CASES:,}")
        tables = []
        for number, part in enumerate(map(_SCHEMA.plain_keys, parts), start=1):
            name = part.get("name", number)
            tables.append((f"{path}, case {name}", {**shared, **part, "name": f"{stem}/{name}"}))
    if any(items > MAX_ITEMS for items in accumulate(_items(table) for _, table in tables)):
        raise CaseError(
            f"{path} is too large: a case has at most {MAX_REQUESTS} requests, and a file at most "
            f"{MAX_ITEMS} list items over all its cases and steps, counting `repeat`"
        )
    return [_located(path, where, table) for where, table in tables]


def _items(value: Any) -> int:
    """Count the list items that a value stands for, without expanding `repeat`."""
    if isinstance(value, list):
        return sum(max(1, _items(item)) for item in value)
    if not isinstance(value, dict):
        return 0
    repeats = [item for key, item in value.items() if key.lower() == "repeat" and type(item) is int]
    return max([sum(map(_items, value.values())), *repeats])


def _located(path: Path, where: str, table: Mapping[str, Any]) -> Case:
    try:
        case = from_table(table)
        return replace(case, tensors=str(path.absolute().parent / case.tensors)) if case.tensors else case
    except CaseError as error:
        raise CaseError(f"{where}: {error}") from error


def from_table(table: Mapping[str, Any]) -> Case:
    """Build a case from a TOML table, whatever its letter case. The inverse of `to_table`."""
    settings = settings_from_table(table)
    if not settings.keys() & {"requests", "steps"}:
        raise CaseError("a case needs the key 'requests'")
    return Case(**settings)


def settings_from_table(table: Mapping[str, Any]) -> dict[str, Any]:
    """Convert some keys of a case to its fields. Each is checked on its own, not against the others."""
    settings = _SCHEMA.fields(Case, table)
    if settings.keys() >= {"requests", "steps"}:
        raise CaseError("a case has either requests or steps, not both")
    return settings


def _names(value: Any, path: str) -> tuple[str, ...]:
    return tuple(name.lower().replace("_", "-") for name in _SCHEMA.value(value, tuple[str, ...], path))


def _requests(entries: Any, path: str) -> tuple[Request, ...]:
    """Read a list of requests. Each is `[queries, keys]`, or a table, which may also have `repeat`."""
    if not isinstance(entries, list):
        raise CaseError(f"{path} must be a list, such as [{{ queries = 1, keys = 100 }}]")
    requests: list[Request] = []
    for number, entry in enumerate(entries):
        if isinstance(entry, list) and len(entry) == 2:
            entry = {"queries": entry[0], "keys": entry[1]}
        if not isinstance(entry, dict):
            raise CaseError(f"a request is [queries, keys] or {{ queries = 1, keys = 100 }}, not {entry!r}")
        entry, place = _SCHEMA.plain_keys(entry), f"{path}[{number}]"
        repeat = _SCHEMA.value(entry.pop("repeat", 1), int, f"{place}.repeat")
        if not 1 <= repeat <= MAX_REQUESTS - len(requests):
            raise CaseError(f"repeat must be at least 1, and a case has at most {MAX_REQUESTS} requests")
        requests += [Request(**_SCHEMA.fields(Request, entry, place))] * repeat
    return tuple(requests)


def _cases(tables: Any, path: str) -> tuple[Case, ...]:
    if not (isinstance(tables, list) and all(isinstance(table, dict) for table in tables)):
        raise CaseError(f"{path} must be a list of tables, each with the keys of a case")
    return tuple(map(from_table, tables))


_SCHEMA = Schema(
    CaseError,
    readers={"requests": _requests, "checks": _names, "also_on": _names, "off": _names, "after": _cases},
    synonyms={
        "float16": "fp16",
        "half": "fp16",
        "f16": "fp16",
        "bfloat16": "bf16",
        "float32": "fp32",
        "f32": "fp32",
        "gqa": "paged",
    },
)


def to_table(case: Case) -> dict[str, Any]:
    """Return a case's shape, and the other fields that differ from their defaults, for TOML or JSON."""
    always = ("q_heads", "dtype", "causal", "page_size")
    table = {name: getattr(case, name) for name in always} | _changed(case)
    if case.pools == (1 if case.kind == "mla" or case.pointers else 2):
        del table["pools"]
    del table["requests"]
    table.pop("steps", None)
    if case.after:
        table["after"] = [to_table(earlier) for earlier in case.after]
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
    lists = {key: table.pop(key) for key in ("after", "steps", "requests") if key in table}
    lines = [f"format = {FORMAT}", *(f"{key} = {_toml(value)}" for key, value in table.items())]
    for key, entries in lists.items():
        lines += [f"{key} = [", *(f"  {_toml(entry)}," for entry in entries), "]"]
    return "".join(f"{line}\n" for line in lines)


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list):
        return "[" + ", ".join(map(_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def digest(case: Case) -> str:
    """Return a short hash of a case's content."""
    return f"{zlib.crc32(to_toml(case).encode(errors='replace')):08x}"
