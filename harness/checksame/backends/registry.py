"""Finds backends by name: built in, from an entry point, or a user's function or class."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from typing import Any

import torch

from checksame.backends.adapters import BUILT_IN
from checksame.backends.failures import build_failure
from checksame.backends.kernel import Backend, accepted_keywords
from checksame.backends.loading import load_target, summarise
from checksame.backends.protocol import BuiltIn, Unavailable
from checksame.errors import ChecksameError, UnavailableError
from checksame.spelling import suggestion

ENTRY_POINTS = "checksame.backends"


@dataclass(frozen=True)
class Roster:
    backends: list[Backend] = field(default_factory=list)
    unavailable: dict[str, str] = field(default_factory=dict)  # name: reason


def registered() -> dict[str, BuiltIn]:
    """Return every backend that has a name. An entry point cannot replace a built-in one."""
    table = dict(BUILT_IN)
    for point in entry_points(group=ENTRY_POINTS):
        table.setdefault(point.name, BuiltIn(f"{point.module}:{point.attr}", summary=point.value))
    return table


def choose_device(name: str | None = None) -> torch.device:
    """Return the named device, by default the GPU if there is one, and make a GPU the current one."""
    try:
        device = torch.device(name.lower() if name else "cuda" if torch.cuda.is_available() else "cpu")
    except RuntimeError:
        device = torch.device("meta")
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise ChecksameError(f"the device must be cpu, cuda or cuda:N, not {name!r}")
    if (device.index or 0) >= torch.cuda.device_count():
        raise ChecksameError(f"there is no device {name}: torch sees {torch.cuda.device_count()} GPUs")
    if device.index is not None:
        torch.cuda.set_device(device)
    return torch.device("cuda", torch.cuda.current_device())


def load_all(table: Mapping[str, BuiltIn], device: torch.device) -> Roster:
    roster = Roster()
    for name, entry in table.items():
        try:
            roster.backends.append(_start(name, load_target(entry.target), entry.options, device))
        except (Unavailable, ChecksameError) as error:
            roster.unavailable[name] = str(error)
    return roster


def resolve(specs: Sequence[Any], device: torch.device, also: Sequence[str] = ()) -> Roster:
    """Load backends. A spec is a name, `module:name`, `file.py:name`, or a function, class or object.

    Without specs: every default backend, and those named in `also`.
    One that is asked for and cannot run is an error.
    """
    table = registered()
    if not specs:
        extra = {name for word in also for name in _family(word, table)}
        return load_all({name: e for name, e in table.items() if e.default or name in extra}, device)
    backends: dict[str, Backend] = {}
    unavailable: dict[str, str] = {}
    for spec in dict.fromkeys(specs):
        roster = _resolve_one(spec, table, device)
        if not roster.backends:
            reasons = "; ".join(dict.fromkeys(roster.unavailable.values()))
            raise UnavailableError(f"backend {spec} is unavailable: {reasons}")
        for backend in roster.backends:
            while not isinstance(spec, str) and backend.name in backends:  # two closures of one name
                backend.name += "'"
            backends.setdefault(backend.name, backend)
        unavailable |= roster.unavailable
    return Roster(list(backends.values()), unavailable)


def names_of(spec: str) -> list[str]:
    """Return the backends that a spec stands for, without loading them."""
    return [spec] if ":" in spec else list(_family(spec, registered()))


def _resolve_one(spec: Any, table: Mapping[str, BuiltIn], device: torch.device) -> Roster:
    if isinstance(spec, str) and ":" not in spec:
        return load_all(_family(spec, table), device)
    name = spec if isinstance(spec, str) else getattr(spec, "__name__", type(spec).__name__)
    try:
        return Roster([_start(name, load_target(spec) if isinstance(spec, str) else spec, {}, device)])
    except Unavailable as error:
        return Roster(unavailable={name: str(error)})


def _family(word: str, table: Mapping[str, BuiltIn]) -> dict[str, BuiltIn]:
    for wanted in (word, word.lower().replace("_", "-")):
        if wanted in table:
            return {wanted: table[wanted]}
    if variants := {name: entry for name, entry in table.items() if name.startswith(f"{wanted}-")}:
        return variants
    if word.lower().endswith(".py"):
        raise ChecksameError(f"name the function too: {word}:FUNCTION")
    raise ChecksameError(f"no backend is named {word!r}{suggestion(word, table)}")


def _start(name: str, kernel: Any, options: Mapping[str, Any], device: torch.device) -> Backend:
    if isinstance(kernel, type):
        if "device" in accepted_keywords(kernel):
            options = {**options, "device": device}
        try:
            kernel = kernel(**options)
        except Unavailable:
            raise
        except Exception as error:  # such as a failed build, which a test run must not skip
            raise ChecksameError(
                f"cannot start {name}: {build_failure(error) or summarise(error)}"
            ) from error
    return Backend(name, kernel, device)
