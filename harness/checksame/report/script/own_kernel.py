"""Imports a user's kernel. The stand-alone scripts of users' kernels contain this file."""

import importlib.util
import inspect
import sys
from functools import reduce
from pathlib import Path
from types import ModuleType
from typing import Any

import torch


class StandIn(ModuleType):
    """Replaces checksame where it is not installed, so that a file with `@checksame.backend` still loads."""

    def backend(self, kernel: Any = None, /, **contract: Any) -> Any:
        return kernel or (lambda target: target)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name[0].islower():  # a submodule
            return self
        return type(name, (Exception,), {"__init__": lambda *_, **__: None})  # Contract, Unsupported, ...


def import_kernel(device: torch.device, folder: str, module: str, name: str) -> Any:
    """Import `name` from `module`, which is a file in `folder` or a dotted name."""
    try:
        correct = importlib.import_module("checksame.backends.triton_interpreter").correct_triton_interpreter
    except ImportError:
        correct = None
        for part in ("", ".backends", ".problem"):
            sys.modules[f"checksame{part}"] = StandIn("checksame")
    sys.path.append(folder)
    if module.lower().endswith(".py"):
        spec: Any = importlib.util.spec_from_file_location("kernel_under_test", Path(folder, module))
        home = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(home)
    else:
        home = importlib.import_module(module)
    if correct:
        correct()
    kernel: Any = reduce(getattr, name.split("."), home)
    if isinstance(kernel, type):
        return kernel(device=device) if "device" in inspect.signature(kernel).parameters else kernel()
    return kernel
