"""Builds the features of a call from case keys, or from a kernel's own arguments, and validates them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from checksame.attention.description import UNUSED_ARGUMENTS, Attention
from checksame.attention.feature import Feature
from checksame.attention.places import Shape
from checksame.attention.registry import REGISTERED
from checksame.errors import CaseError, require
from checksame.spelling import suggestion

_OFF = {key: off for kind in REGISTERED for key, off in kind.off().items()}
# The features that share a key with another, as the cache formats do.
_SHARING = [a for a in REGISTERED if any(a is not b and a.off().keys() & b.off().keys() for b in REGISTERED)]


def features_in(keys: Mapping[str, Any]) -> tuple[Feature, ...]:
    """Return the features that some case keys switch on. A missing key counts as off."""
    kinds = [kind for kind in REGISTERED if kind.is_on(keys)]
    owned = {key for kind in kinds for key in kind.off()}
    for key, off in _OFF.items():
        if key not in owned and keys.get(key, off) != off:
            raise CaseError(_why_unowned(key, keys[key]))
    return tuple(kind(**{key: keys.get(key, off) for key, off in kind.off().items()}) for kind in kinds)


def kinds_with(keys: Mapping[str, Any]) -> list[type[Feature]]:
    """List the features that some keys ask for, if only by a value such as k_scale that needs the feature."""
    on = [kind for kind in REGISTERED if kind.is_on(keys)]
    for key, off in _OFF.items():
        if keys.get(key, off) != off and not any(key in kind.off() for kind in on):
            on.append(next(kind for kind in REGISTERED if key in kind.off()))
    return on


def _why_unowned(key: str, value: Any) -> str:
    """Say what is wrong with a key that is set, though none of the features that have it is on."""
    owners = [kind for kind in REGISTERED if key in kind.off()]
    if key == next(iter(owners[0].off())):
        names = [kind.name for kind in owners]
        return f"{key} must be one of {', '.join(names)}, not {value!r}{suggestion(str(value), names)}"
    return f"{key} needs {' or '.join(kind.name for kind in owners)}"


def conflict(kinds: Sequence[type[Feature]], causal: bool) -> str | None:
    """Return why these features cannot be in one case, or None."""
    families: dict[str, str] = {}
    for kind in kinds:
        if kind.needs_causal not in (None, causal):
            return f"{next(iter(kind.off()))} needs causal = {str(kind.needs_causal).lower()}"
        if kind.family and families.setdefault(kind.family, kind.name) != kind.name:
            return f"a call cannot have both {families[kind.family]} and {kind.name}"
        for other in kinds:
            if other.name in kind.excludes:
                return f"a call cannot have both {other.name} and {kind.name}"
    return None


def validate(features: Sequence[Feature], shape: Shape) -> None:
    """Raise CaseError unless each feature is valid for the shape, and all go together."""
    for feature in features:
        feature.check(shape)
    reason = conflict([type(feature) for feature in features], shape.causal)
    require(reason is None, reason or "")


def require_known(arguments: Mapping[str, Any]) -> None:
    """Raise TypeError, as for any unexpected keyword, unless each name is an argument of some feature."""
    for name in arguments:
        if name not in UNUSED_ARGUMENTS:
            raise TypeError(f"attention has no argument {name!r}{suggestion(name, UNUSED_ARGUMENTS)}")


def with_plain_numbers(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Take a tensor that repeats one value, as FA3's descales do, for that number where one is expected."""
    plain = dict(arguments)
    for name, value in arguments.items():
        if isinstance(value, Tensor) and UNUSED_ARGUMENTS[name] is not None:
            values = value.unique()
            require(len(values) == 1, f"{name} must be one number, but it holds {len(values)} different ones")
            plain[name] = values.item()
    return plain


def from_arguments(scale: float, arguments: Mapping[str, Any], shape: Shape) -> Attention:
    """Describe a call from a kernel's arguments, named as a Batch's attributes. None stands for unused."""
    require_known(arguments)
    arguments = with_plain_numbers(arguments)
    require(0 < scale < math.inf, f"sm_scale must be positive and finite, not {scale}")
    keys: dict[str, Any] = {}
    shape = replace(shape, causal=bool(arguments.get("causal")))
    named = {kind.family for kind in _SHARING if kind.is_on(arguments)}
    for kind in REGISTERED:
        if kind in _SHARING and kind.family in named and not kind.is_on(arguments):
            continue  # such as k_scale, which then belongs to another cache format
        if own := {name: arguments[name] for name in kind.unused() if arguments.get(name) is not None}:
            converted = kind.from_arguments(own, shape)
            keys |= {k: kind.convert(k, v) if k in kind.off() else v for k, v in converted.items()}
    features = features_in(keys)
    shape = replace(shape, causal=bool(keys.get("causal")))  # a feature may have switched it off
    validate(features, shape)
    return Attention(float(scale), tuple(feature.resolve(shape) for feature in features))
