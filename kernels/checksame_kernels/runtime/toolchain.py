"""Finds the compilers."""

import os
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

from checksame_kernels.errors import BuildError

USUAL_NVCC = "/usr/local/cuda/bin/nvcc"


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
    """That of CUDA_HOME; else one of torch's major version, whose output the driver can load; else any."""
    homes = filter(None, map(os.environ.get, ("CUDA_HOME", "CUDA_PATH")))
    named = [nvcc for home in homes if (nvcc := Path(home, "bin/nvcc")).is_file()]
    candidates = [Path(path) for path in (shutil.which("nvcc"), USUAL_NVCC) if path]
    candidates += [nvcc for folder in sys.path for nvcc in Path(folder).glob("nvidia/cu*/bin/nvcc")]
    if not (present := named[:1] or [nvcc for nvcc in candidates if nvcc.is_file()]):
        raise BuildError(
            "no nvcc: run `pip install 'cuda-toolkit[nvcc,cccl,cudart]==13.0.*'` (checksame's extra `nvcc`), "
            "or install a CUDA toolkit and set CUDA_HOME"
        )
    if torch.version.cuda:
        for nvcc in present:
            with suppress(BuildError):
                if f"release {torch.version.cuda.split('.')[0]}." in _identify((str(nvcc),)).version:
                    return _identify((str(nvcc),))
    return _identify((str(present[0]),))


@cache
def _identify(command: tuple[str, ...]) -> Compiler:
    try:
        answer = subprocess.run([*command, "--version"], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise BuildError(f"the compiler `{shlex.join(command)}` does not run: {error}") from error
    return Compiler(command, answer.stdout)
