"""Imports the object that `module:name` or `file.py:name` stands for."""

import importlib.util
import sys
import traceback
import zlib
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from checksame.backends.failures import build_failure
from checksame.backends.protocol import Unavailable
from checksame.errors import ChecksameError
from checksame.spelling import suggestion

_HARNESS = str(Path(__file__).parents[1])


def summarise(error: BaseException) -> str:
    """Describe an exception in one line, with the innermost place in the kernel's own Python code."""
    text = " ".join(str(error).split())
    text = f"{type(error).__name__}: {text[:400]}" if text else type(error).__name__
    frames = [
        f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(("<", _HARNESS))
    ]
    own = [
        frame
        for frame in frames
        if "site-packages" not in frame.filename and "importlib" not in frame.filename
    ]
    return f"{text} ({Path(own[-1].filename).name}:{own[-1].lineno})" if own else text


def load_target(target: str) -> Any:
    where, _, name = target.rpartition(":")
    try:
        found: Any = (
            _import_file(Path(where).expanduser()) if where.lower().endswith(".py") else _import(where)
        )
    except Unavailable:
        raise
    except (Exception, SystemExit) as error:
        cause = str(error) if isinstance(error, ChecksameError) else build_failure(error) or summarise(error)
        raise ChecksameError(f"cannot import {where}: {cause}") from error
    for part in name.split("."):
        if not hasattr(found, part):
            public = [key for key, value in vars(found).items() if callable(value) and key[0] != "_"]
            raise ChecksameError(f"{where} has no {name!r}{suggestion(part, public)}")
        found = getattr(found, part)
    return found


def _import(module: str) -> ModuleType:
    _search(Path.cwd())  # as `python -m` would
    return import_module(module)


def _search(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise ChecksameError("no such file")
    path = path.resolve()
    name = f"{path.stem.replace('.', '_')}_{zlib.crc32(bytes(path)):08x}"  # shadows no other module
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        if spec is None or spec.loader is None:
            raise ChecksameError("not a Python file")
        _search(path.parent)
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
