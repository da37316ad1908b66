"""Loads csrc/launcher, the compiled part of every call. Its source documents the functions."""

import ctypes
from collections.abc import Callable, Hashable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch

from checksame_kernels.errors import LaunchError
from checksame_kernels.runtime.build import Build
from checksame_kernels.runtime.emulated_graph import recording
from checksame_kernels.runtime.params import STRUCTS, layout_checks


class Launcher(NamedTuple):
    describe: Callable[..., tuple[Hashable | None, int]]
    launch: Callable[..., None]
    call: Callable[..., None]
    is_capturing: Callable[[int], bool]


def launcher_build() -> Build:
    includes = ['#include "launcher/launcher.cpp"', '#include "topk/params.h"']
    return Build.of_library("launcher", [*includes, *layout_checks(STRUCTS, {})], [])


@cache
def launcher() -> Launcher:
    return launcher_build().load(_open)


def _open(library: Path) -> Launcher:
    entry = ctypes.PyDLL(str(library)).open_launcher
    entry.argtypes, entry.restype = (ctypes.c_char_p, ctypes.c_int, *[ctypes.py_object] * 4), ctypes.py_object
    torch_library = bytes(Path(torch._C.__file__))
    return Launcher(*entry(torch_library, _handle_offset(), torch.Tensor, None, LaunchError, _recorded))


def _handle_offset() -> int:
    """Finds the byte at which a Python tensor holds its at::Tensor. That depends on torch's version."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        tensor = torch.empty(0, device="cpu")
    stored = ctypes.string_at(id(tensor), torch.Tensor.__basicsize__)
    return stored.index(bytes(ctypes.c_void_p(tensor._cdata)))


def _recorded(recipes: bytes, values: tuple[int, ...]) -> bool:
    """Gives an emulated launch to the graph that is being captured. Returns False if there is none."""
    if (steps := recording.get()) is not None:
        steps.append(partial(launcher().launch, recipes, *values))
    return steps is not None
