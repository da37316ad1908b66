"""Finds the C++ compiler and nvcc, and says what to do when one is missing or unsuitable."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

from checksame_kernels.errors import BuildError

USUAL_NVCC = "/usr/local/cuda/bin/nvcc"
HOST_CURE = "install g++ or clang++, or set CXX"
CUDA_CURE = (
    "run `pip install 'cuda-toolkit[nvcc,cccl,cudart]==13.0.*'` (checksame's extra `nvcc`), "
    "or install a CUDA toolkit and set CUDA_HOME"
)

Version = tuple[int, int]  # of CUDA

# The first nvcc that builds the kernels for each architecture.
_FIRST_NVCC = {"sm_89": (12, 1), "sm_90a": (12, 0), "sm_100": (12, 8), "sm_120": (12, 8)}
_FIRST_NVCC |= {"sm_103": (12, 9), "sm_121": (12, 9), "sm_110": (13, 0)}
_OLDEST_NVCC = (11, 7)  # which brought __grid_constant__


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    version: str  # the output of --version
    cure: str = ""  # how to get another one


def host_compiler() -> Compiler:
    """Returns the compiler that CXX names, or else the first C++ compiler on PATH."""
    named = shlex.split(os.environ.get("CXX", ""))
    if named:
        return _identify(tuple(named), HOST_CURE)
    for name in ("c++", "g++", "clang++"):
        if path := shutil.which(name):
            return _identify((path,), HOST_CURE)
    raise BuildError(f"no C++ compiler: {HOST_CURE}")


def cuda_compiler(arch: str = "sm_80", driver: Version | None = None) -> Compiler:
    """Returns an nvcc that knows `arch`, and whose output a driver for that CUDA version can load.

    CUDA_HOME's is the only candidate if there is one. Among several, one of torch's major version wins.
    """
    usable, faults = [], []
    for path in _installed_nvccs():
        try:
            usable.append(_suitable(_identify((str(path),), CUDA_CURE), arch, driver))
        except BuildError as fault:
            faults.append(fault)
    if not usable:
        raise faults[0] if faults else BuildError(f"no nvcc: {CUDA_CURE}")
    like_torch = f"release {(torch.version.cuda or 'none').split('.')[0]}."
    return next((nvcc for nvcc in usable if like_torch in nvcc.version), usable[0])


def _installed_nvccs() -> list[Path]:
    homes = filter(None, map(os.environ.get, ("CUDA_HOME", "CUDA_PATH")))
    named = [nvcc for home in homes if (nvcc := Path(home, "bin/nvcc")).is_file()]
    others = [Path(path) for path in (shutil.which("nvcc"), USUAL_NVCC) if path]
    others += [nvcc for folder in sys.path for nvcc in Path(folder).glob("nvidia/cu*/bin/nvcc")]
    return named[:1] or [nvcc for nvcc in others if nvcc.is_file()]


def _suitable(nvcc: Compiler, arch: str, driver: Version | None) -> Compiler:
    if not (release := re.search(r"release (\d+)\.(\d+)", nvcc.version)):
        return nvcc
    version, needed = (int(release[1]), int(release[2])), _FIRST_NVCC.get(arch, _OLDEST_NVCC)
    found = "{} is CUDA {}.{}".format(nvcc.command[0], *version)
    if version < needed:
        raise BuildError(f"{found}, too old for {arch}, which needs {needed[0]}.{needed[1]}: {CUDA_CURE}")
    if driver and version[0] > driver[0]:  # a driver loads the cubins of any minor version
        raise BuildError(
            f"{found}, too new for this driver, which serves CUDA {driver[0]}.{driver[1]}: "
            f"update the driver, or install a CUDA {driver[0]} toolkit and set CUDA_HOME"
        )
    return nvcc


@cache
def _identify(command: tuple[str, ...], cure: str) -> Compiler:
    try:
        answer = subprocess.run([*command, "--version"], capture_output=True, errors="replace", check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise BuildError(f"the compiler `{shlex.join(command)}` does not run ({error}): {cure}") from error
    return Compiler(command, answer.stdout, cure)
