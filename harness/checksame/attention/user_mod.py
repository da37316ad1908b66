"""A user's `mask_mod` or `score_mod`: its name in a case, and a guarded way to call it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from checksame.attention.places import Places
from checksame.errors import CaseError, ChecksameError

# The wrong arguments that a kernel may give a mod: the mistake's name, what it passes, and how.
MISREADINGS: list[tuple[str, str, Callable[[Places], Places]]] = [
    ("from-row", "a query's row for its position", Places.top_left),
    ("of-first-request", "b = 0 for every request", Places.in_first_request),
    ("of-first-head", "h = 0 for every head", lambda at: replace(at, head=at.head * 0)),
    ("one-late", "positions that count from 1", lambda at: at.shifted(1)),
]


class UserMod(str):
    """A function that stands in a case as its name. Files and other processes get only the name."""

    function: Callable[..., Any]

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)

    def __deepcopy__(self, memo: Any) -> "UserMod":
        return self


def named_mod(key: str, value: Any) -> str:
    """Wrap a function as a UserMod. A name alone stays as it is, until a backend's contract supplies it."""
    if isinstance(value, str):
        return value
    if not callable(value):
        raise CaseError(f"{key} must be a function, not {value!r}")
    mod = UserMod(getattr(getattr(value, "func", value), "__name__", type(value).__name__))
    mod.function = value
    return mod


def call_mod(key: str, mod: str, places: Places, *scores: Tensor) -> Tensor:
    """Call a mod with FlexAttention's arguments, and check that its result broadcasts against them."""
    if not isinstance(mod, UserMod):
        raise ChecksameError(f"the case names the {key} {mod}; run it on the backend that declares that")
    # Explanations try positions just outside the request, which a mod's own lookup tables need not hold.
    lowest, highest = (places.keys - places.queries).clamp(max=0), places.keys.maximum(places.queries) - 1
    query, key_index = places.query.clamp(lowest, highest), places.key.minimum(places.keys - 1).clamp(min=0)
    arguments = [x.clone() for x in (*scores, places.request, places.head, query, key_index)]
    try:
        result = mod(*arguments)
    except Exception as error:
        reason = " ".join(str(error).split())
        raise ChecksameError(f"{key} {mod} raised {type(error).__name__}: {reason:.300}") from error
    whole = np.broadcast_shapes(*(x.shape for x in arguments))
    if not isinstance(result, Tensor):
        raise ChecksameError(f"{key} {mod} returned {type(result).__name__}, not a tensor")
    fits = all(size in (1, wanted) for size, wanted in zip(result.shape, whole, strict=False))
    if result.ndim not in (0, len(whole)) or not fits:
        raise ChecksameError(
            f"{key} {mod} returned the shape {list(result.shape)} for arguments that broadcast to "
            f"{list(whole)}; it must work element by element"
        )
    return result.to(places.key.device)
