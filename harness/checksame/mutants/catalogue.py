"""Finds mutants by name."""

import pkgutil
from collections.abc import Sequence
from fnmatch import fnmatchcase
from importlib import import_module

from checksame.errors import ChecksameError
from checksame.mutants import faults
from checksame.mutants.kinds import REGISTERED, Kind, Mutant
from checksame.spelling import suggestion


def mutants(patterns: Sequence[str] = ()) -> list[Mutant]:
    """Those whose names match a shell pattern, or all; ordered by kind."""
    for module in pkgutil.iter_modules(faults.__path__):
        import_module(f"{faults.__name__}.{module.name}")
    every = sorted(REGISTERED, key=lambda mutant: (list(Kind).index(mutant.kind), mutant.name))
    names = [mutant.name for mutant in every]
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise ChecksameError(f"no mutant is named {pattern!r}{suggestion(pattern, names)}")
    return [m for m in every if not patterns or any(fnmatchcase(m.name, pattern) for pattern in patterns)]
