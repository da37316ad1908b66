"""Recognises compilers, by a program's name or by a Python file in a call stack."""

import re
from pathlib import Path

# Programs that compile or link, with or without a target prefix and a version suffix.
_COMPILER = re.compile(
    r"(.*-)?(nvcc|ptxas|cicc|nvlink|fatbinary|hipcc|cc|c\+\+|gcc|g\+\+|cc1|cc1plus|clang|clang\+\+|rustc|ld"
    r"|ninja|cmake|make)(-?[\d.]+)?"
)
# Parts of the paths of Python code that compiles kernels, or waits for another process to.
_COMPILING_CODE = (
    "/checksame_kernels/runtime/build.py",
    "/flashinfer/jit/",
    "/tvm_ffi/cpp/",
    "/cpp_extension.py",
    "/torch/_dynamo/convert_frame.py",
    "/torch/_inductor/compile_fx.py",
    "/triton/compiler/",
    "/triton/runtime/autotuner.py",
    "/triton/runtime/build.py",
    "/nvrtc",
    "/numba/core/compiler.py",
    "/cupy/cuda/compiler.py",
    "/cutlass/base_dsl/compiler.py",
    "/tilelang/engine/",
    "/jax/_src/compiler.py",
)


def is_compiler(program: str) -> bool:
    return bool(_COMPILER.fullmatch(Path(program).name))


def is_compiling_code(file: str) -> bool:
    return any(part in file for part in _COMPILING_CODE)
