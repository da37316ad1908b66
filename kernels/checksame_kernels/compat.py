"""Keeps the module paths of release 0.1.0 importable, such as `checksame_kernels.chips`."""

import sys
from importlib import import_module

_MOVED_TO = {
    "families": ("settings", "sm80", "sm90", "variants"),
    "ops": ("append", "merging", "mla", "paged", "pools", "rope", "wrapper"),
    "planning": ("capacity", "page_table", "planner", "routing", "validation"),
    "runtime": ("build", "chips", "launch", "toolchain"),
}


def alias_moved_modules() -> None:
    """Register each moved module under its old import path too.

    The old path gives the module itself, not a copy, so patching it still takes effect.
    """
    for folder, names in _MOVED_TO.items():
        for name in names:
            module = import_module(f"{__package__}.{folder}.{name}")
            sys.modules[f"{__package__}.{name}"] = module
            setattr(sys.modules[__package__], name, module)
