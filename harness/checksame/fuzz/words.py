"""Reads a Scope from words as people type them, on the command line or in settings."""

import tomllib
from collections.abc import Sequence
from typing import Any

from checksame.attention import OPTIONAL
from checksame.errors import ChecksameError
from checksame.fuzz.limits import Scope
from checksame.models import Layer
from checksame.problem.case_file import settings_from_table
from checksame.spelling import suggestion

Words = Sequence[str] | None  # each may be a comma-separated list
_OFF = {"sm_scale": None} | {key: off for kind in OPTIONAL for key, off in kind.off().items()}
_SETTABLE = ("causal", "splits", "layout", *_OFF)


def scope_from(
    dtype: Words,
    head_dim: Words,
    page_size: Words,
    options: Words,
    without: Words,
    options_at_once: int,
    heads: Words = None,
    settings: Sequence[str] | None = None,
    layers: Sequence[Layer] = (),
) -> Scope:
    """Parse the words of the fuzzer's options into a Scope.

    Each of `settings` is "key=value,value", where the key is one that case files use.
    """
    return Scope(
        dtypes=_words(dtype),
        head_dims=[_pair("--head-dim", word) for word in _words(head_dim)],
        page_sizes=[_positive("--page-size", word) for word in _words(page_size)],
        options=None if options is None else [word for word in _words(options) if word != "none"],
        without=_words(without),
        options_at_once=max(0, options_at_once),
        heads=[_pair("--heads", word) for word in _words(heads)],
        fixed=_fixed(settings or ()),
        layers=layers,
    )


def _words(values: Words) -> list[str]:
    words = (word.strip() for value in values or [] for word in value.split(","))
    return [word.lower().replace("-", "_") for word in words if word]


def _positive(flag: str, word: str) -> int:
    if not word.isdecimal() or not 0 < int(word) <= 2**16:
        raise ChecksameError(f"{flag} takes whole numbers from 1 to 65536, not {word!r}")
    return int(word)


def _pair(flag: str, word: str) -> tuple[int, int]:
    """Read "192/128", or "128" for two equal numbers."""
    first, _, second = word.partition("/")
    return _positive(flag, first), _positive(flag, second or first)


def _fixed(settings: Sequence[str]) -> dict[str, list[Any]]:
    fixed: dict[str, list[Any]] = {}
    for setting in settings:
        name, _, values = setting.partition("=")
        key = name.strip().lower().replace("-", "_")
        if key not in _SETTABLE:
            raise ChecksameError(
                f"--set takes KEY=VALUE, and has no key {name!r}{suggestion(key, _SETTABLE)}"
            )
        fixed.setdefault(key, []).extend(_value(key, word.strip().lower()) for word in values.split(","))
    return fixed


def _value(key: str, word: str) -> Any:
    if word == "none" and key in _OFF:
        return _OFF[key]
    try:
        value = tomllib.loads(f"value = {word}")["value"]
    except tomllib.TOMLDecodeError:  # a bare word, such as hnd
        value = word
    return settings_from_table({key: value})[key]
