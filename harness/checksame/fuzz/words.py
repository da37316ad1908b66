"""A Scope from words as people type them, on the command line or in settings."""

from collections.abc import Sequence

from checksame.errors import ChecksameError
from checksame.fuzz.limits import Scope

Words = Sequence[str] | None  # each may be a comma-separated list


def scope_from(
    dtype: Words, head_dim: Words, page_size: Words, options: Words, without: Words, options_at_once: int
) -> Scope:
    return Scope(
        dtypes=_words(dtype),
        head_dims=[_dim_pair(word) for word in _words(head_dim)],
        page_sizes=[_positive("--page-size", word) for word in _words(page_size)],
        options=None if options is None else [word for word in _words(options) if word != "none"],
        without=_words(without),
        options_at_once=max(0, options_at_once),
    )


def _words(values: Words) -> list[str]:
    words = (word.strip() for value in values or [] for word in value.split(","))
    return [word.lower().replace("-", "_") for word in words if word]


def _positive(flag: str, word: str) -> int:
    if not word.isdecimal() or not 0 < int(word) <= 2**16:
        raise ChecksameError(f"{flag} takes whole numbers from 1 to 65536, not {word!r}")
    return int(word)


def _dim_pair(word: str) -> tuple[int, int]:
    qk, _, v = word.partition("/")
    return _positive("--head-dim", qk), _positive("--head-dim", v or qk)
