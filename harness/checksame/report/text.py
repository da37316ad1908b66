"""Makes users' text safe to show."""


def printable(text: str) -> str:
    """Escape control characters and lone surrogates, which could drive a terminal or break XML."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
