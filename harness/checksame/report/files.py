"""Writes report files, whole or not at all."""

import json
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from checksame.errors import ChecksameError

SCHEMA = 1
Verdict = Literal["pass", "fail", "error"]


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_bytes(path: Path, data: bytes) -> None:
    try:
        if path.exists() and not path.is_file():  # /dev/stdout or a pipe, which a rename would replace
            path.write_bytes(data)
            return
        path = path.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{path.name}.{os.getpid()}")
        try:
            partial.write_bytes(data)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise ChecksameError(f"cannot write {path}: {error.strerror}") from error


def remove_stale(*paths: Path | None) -> None:
    """Delete an earlier run's report files, except devices, pipes and a file reached through /dev/stdout."""
    for path in filter(None, paths):
        with suppress(OSError):
            if path.is_file() and path.absolute().parts[1] not in ("dev", "proc"):
                path.resolve().unlink()


def write_json(path: Path, verdict: Verdict, fields: Mapping[str, Any]) -> None:
    """Strict JSON: NaN and the infinities become the strings "nan", "inf" and "-inf"."""
    document = _spell_non_finite({"schema": SCHEMA, "verdict": verdict, **fields})
    write_text(path, json.dumps(document, indent=1, allow_nan=False) + "\n")


def _spell_non_finite(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    if isinstance(value, Mapping):
        return {key: _spell_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_spell_non_finite(item) for item in value]
    return value
