"""An import hook that serves the old module paths and names in `moved.py`."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from checksame.compat.moved import MODULES, NAMES


class OldPathFinder(MetaPathFinder):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname in MODULES:
            return ModuleSpec(fullname, _Alias())
        if fullname in NAMES and (spec := PathFinder.find_spec(fullname, path)) and spec.origin:
            spec.loader = _WithOldNames(fullname, spec.origin)
            return spec
        return None


class _Alias(Loader):
    """Gives the module's new object under its old path, so that patching one patches both."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MODULES[module.__name__])


class _WithOldNames(SourceFileLoader):
    """Loads a module as usual, then lets it find the names that have left it."""

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        homes, members = NAMES[self.name], vars(module)

        def find(name: str) -> Any:
            if name not in homes:
                raise AttributeError(f"module {self.name!r} has no attribute {name!r}")
            return resolve_name(homes[name])

        members["__getattr__"] = find
        if "__all__" in members:
            members["__all__"] = [*members["__all__"], *homes]
