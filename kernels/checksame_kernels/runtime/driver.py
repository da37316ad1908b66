"""Loads cubins through the CUDA driver, so that one build serves every version of torch."""

import ctypes
from ctypes import byref, c_char_p, c_int, c_void_p
from functools import cache
from pathlib import Path

from checksame_kernels.errors import LaunchError
from checksame_kernels.runtime.build import Specialisation
from checksame_kernels.runtime.toolchain import Version

_MAX_DYNAMIC_SHARED_BYTES = 8  # a CUfunction_attribute
_UNUSABLE_CUBIN = (200, 209, 222, 300)  # CUresults: invalid image, for another GPU, too new, invalid source


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_library(), function)(*arguments):
        reason = c_char_p()
        _library().cuGetErrorString(status, byref(reason))
        message = f"{function} failed with CUDA error {status}: {(reason.value or b'').decode()}"
        raise OSError(message) if status in _UNUSABLE_CUBIN else LaunchError(message)


def cuda_version() -> Version:
    """The latest CUDA version that the driver serves."""
    version = c_int()
    _call("cuDriverGetVersion", byref(version))
    return version.value // 1000, version.value % 1000 // 10


@cache
def primary_context(index: int) -> int:
    """The CUcontext that torch uses on that GPU."""
    device, context = c_int(), c_void_p()
    _call("cuInit", 0)
    _call("cuDeviceGet", byref(device), index)
    _call("cuDevicePrimaryCtxRetain", byref(context), device)
    return context.value or 0


def load_function(context: int, kernel: Specialisation, cubin: Path) -> int:
    """Returns the kernel's CUfunction. Raises OSError if the driver refuses the cubin."""
    module, function = c_void_p(), c_void_p()
    _call("cuCtxPushCurrent_v2", c_void_p(context))
    try:
        _call("cuModuleLoadData", byref(module), cubin.read_bytes())
        _call("cuModuleGetFunction", byref(function), module, kernel.name.encode())
        _call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, kernel.shared_bytes)
    finally:
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))
    return function.value or 0
