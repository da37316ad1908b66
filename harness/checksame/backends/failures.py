"""Tells the machine's troubles from a kernel's faults: a compiler that cannot run, or too little memory."""

import re
import subprocess
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch

from checksame.backends.protocol import Unsupported
from checksame.compilers import is_compiler, is_compiling_code
from checksame.problem import Case
from checksame.problem.memory import has_vast_pool
from checksame.problem.size import memory_free, memory_needed

_NVCC = "install a CUDA toolkit that suits the GPU and the driver, and set CUDA_HOME"
_HOST = "install g++ or clang++, or set CC and CXX"
_NINJA = "run `pip install ninja`, and put it on the PATH"
_DRIVER = "install an NVIDIA driver that is new enough for this CUDA version"
_CHIP = "install or compile a build of this package for this GPU"
_FAILED = "check that nvcc and the C++ compiler work, and suit the GPU and this package"
# What flashinfer, torch, Triton, tvm-ffi and the CUDA driver say, and the cure.
_CURES = {
    "could not find nvcc": _NVCC,
    "nvcc not found": _NVCC,
    "could not find cuda installation": _NVCC,
    "cuda_home environment variable is not set": _NVCC,
    "cannot find ptxas": _NVCC,
    "unsupported gpu architecture": _NVCC,
    "compiled with an unsupported toolchain": _NVCC,
    "is not defined for option 'gpu-name'": _NVCC,
    "unsupported gnu version": "set CC and CXX to a compiler that this nvcc supports",
    "no kernel image is available": _CHIP,
    "driver version is insufficient": _DRIVER,
    "libcuda.so cannot found": _DRIVER,
    "cannot open shared object file": "install that library, or add its folder to LD_LIBRARY_PATH",
    "failed to find c compiler": _HOST,
    "failed to find c++ compiler": _HOST,
    "no working c++ compiler": _HOST,
    "ninja is required": _NINJA,
    "ninja build failed": _FAILED,
    "ninja exited with status": _FAILED,
    "error building extension": _FAILED,
    "c++ compile error": _FAILED,
}
_ASKED_FOR = re.compile(r"allocate ([\d.]+) (byte|KiB|MiB|GiB|TiB|PiB|EiB)|more than (1)EB")
_UNITS = ("byte", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB")
_WORKSPACE = 1 << 30  # bytes that a kernel may allocate, however small the case
_RESIDENT = 8 << 30  # bytes of a GPU that all backends of a process may keep between calls


class CaseTooLarge(Unsupported):
    """Memory ran out on a case that is large enough to explain it."""


def build_failure(error: BaseException) -> str | None:
    """If the error means that a compiler is missing or has failed, return its cause and cure in one line."""
    causes = list(_chain(error))
    for cause in causes:
        if type(cause).__name__ == "BuildError":  # our own, which gives its cure
            return f"cannot be built: {_gist(cause)}"
        text = str(cause).lower()
        if cure := next((cure for sign, cure in _CURES.items() if sign in text), None):
            return f"cannot be built: {_gist(cause)}; {cure}"
    for cause in causes:
        if isinstance(cause, subprocess.CalledProcessError):
            command = cause.cmd.split() if isinstance(cause.cmd, str) else cause.cmd
            if is_compiler(program := str(command[0])):
                return f"cannot be built: {program} exited with status {cause.returncode}; {_FAILED}"
        elif isinstance(cause, OSError) and cause.errno:
            if is_compiler(str(cause.filename)):
                return f"cannot be built: {cause}; install {Path(cause.filename).name} or put it on the PATH"
            files = [frame.filename for frame in traceback.extract_tb(cause.__traceback__)]
            if any(map(is_compiling_code, files)):
                return (
                    f"cannot be built: {cause}; check that its compiler exists and its cache can be written"
                )
    return None


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yield the error and those that it was explicitly raised from."""
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__


def _gist(error: BaseException) -> str:
    """Return the first line of a message, and the first line of the compiler's log that names an error."""
    first, *log = str(error).strip().splitlines() or [""]
    named = (
        line for line in log if re.search(r"error\b(?!=)|fatal|not found", line, re.I) and " -o " not in line
    )
    return " ".join(f"{first[:300]} {next(named, '')[:300]}".split())


def fair_memory(case: Case) -> int:
    """Return the bytes that even a wasteful kernel needs at most: fp32 copies of K, V and all scores."""
    expanded = case.total_keys * case.q_heads * (case.qk_dim + case.v_dim)
    scores = case.q_heads * sum(request.queries * request.keys for request in case.requests)
    return _WORKSPACE + 4 * memory_needed(case) + 8 * expanded + 24 * scores


def leaked_bytes(case: Case, device: torch.device) -> int:
    """Return the GPU memory that this process holds, or 0 if the case and backends' buffers explain it."""
    held = torch.cuda.memory_allocated(device) if device.type == "cuda" else 0
    return held if held > fair_memory(case) + _RESIDENT else 0


def is_too_large(case: Case, device: torch.device, error: BaseException) -> bool:
    """Return whether the size of the case explains an out-of-memory error. If not, the kernel is at fault."""
    fair, asked = fair_memory(case), _ASKED_FOR.search(str(error))
    if asked and (asked[3] or float(asked[1]) * 1024 ** _UNITS.index(asked[2]) > fair):
        return False
    if has_vast_pool(case):
        return True
    if device.type == "cuda":
        if leaked_bytes(case, device):
            return False
        if asked:  # a modest request failed, so other processes hold the GPU's memory
            return True
    return fair > memory_free(device)
