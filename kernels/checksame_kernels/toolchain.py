"""Finds the compilers."""

import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from checksame_kernels.errors import BuildError


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    version: str


def host_compiler() -> Compiler:
    named = os.environ.get("CXX")
    if named:
        return _identify(tuple(shlex.split(named)))
    for name in ("c++", "g++", "clang++"):
        if path := shutil.which(name):
            return _identify((path,))
    raise BuildError("no C++ compiler: install g++ or clang++, or set CXX")


def cuda_compiler() -> Compiler:
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    candidates = [Path(home, "bin/nvcc") for home in homes if home]
    candidates += [Path(path) for path in (shutil.which("nvcc"), "/usr/local/cuda/bin/nvcc") if path]
    candidates += [nvcc for folder in sys.path for nvcc in Path(folder).glob("nvidia/cu*/bin/nvcc")]
    for nvcc in candidates:
        if nvcc.is_file():
            return _identify((str(nvcc),))
    raise BuildError("no nvcc: install the extra `nvcc`, or a CUDA toolkit and set CUDA_HOME")


@cache
def _identify(command: tuple[str, ...]) -> Compiler:
    try:
        answer = subprocess.run([*command, "--version"], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise BuildError(f"the compiler `{shlex.join(command)}` does not run: {error}") from error
    return Compiler(command, answer.stdout)
