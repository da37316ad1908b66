"""Loads csrc/launcher, the compiled part of every call. Its source documents the three functions."""

import ctypes
from collections.abc import Callable, Hashable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from checksame_kernels.errors import LaunchError
from checksame_kernels.runtime.build import Build
from checksame_kernels.runtime.params import STRUCTS, layout_checks


class Launcher(NamedTuple):
    describe: Callable[..., tuple[Hashable | None, int]]
    launch: Callable[..., None]
    is_capturing: Callable[[Callable[[], int]], bool]


def launcher_build() -> Build:
    includes = ['#include "launcher/launcher.cpp"', '#include "topk/params.h"']
    return Build.of_library("launcher", [*includes, *layout_checks(STRUCTS, {})], [])


@cache
def launcher() -> Launcher:
    return launcher_build().load(_open)


def _open(library: Path) -> Launcher:
    entry = ctypes.PyDLL(str(library)).open_launcher
    entry.argtypes, entry.restype = (ctypes.c_char_p, *[ctypes.py_object] * 3), ctypes.py_object
    return Launcher(*entry(bytes(Path(torch._C.__file__)), torch.Tensor, None, LaunchError))
