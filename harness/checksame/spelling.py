"""Help with mistyped names."""

from collections.abc import Iterable
from difflib import get_close_matches


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return the end of an error message: the nearest known name, or else all of them."""
    names = list(known)
    if close := get_close_matches(word.lower(), names, n=1):
        return f"; did you mean {close[0]!r}?"
    return f"; known: {', '.join(names)}"
