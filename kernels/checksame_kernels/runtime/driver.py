"""Loads and launches cubins through the CUDA driver, so one build serves every version of torch."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_uint, c_uint64, c_void_p
from functools import cache
from pathlib import Path

import torch

from checksame_kernels.errors import LaunchError
from checksame_kernels.runtime.build import Specialisation

_MAX_DYNAMIC_SHARED_BYTES = 8  # a CUfunction_attribute
_OVERLAP_ATTRIBUTE = (c_uint64 * 9)(6, 1)  # a CUlaunchAttribute: programmatic stream serialisation, allowed


class _LaunchConfig(ctypes.Structure):
    _fields_ = (("shape", c_uint * 7), ("stream", c_void_p), ("attributes", c_void_p), ("count", c_uint))


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def call(function: str, *arguments: object) -> None:
    if status := getattr(_library(), function)(*arguments):
        reason = c_char_p()
        _library().cuGetErrorString(status, byref(reason))
        raise LaunchError(f"{function} failed with CUDA error {status}: {(reason.value or b'').decode()}")


@cache
def _primary_context(index: int) -> c_void_p:
    device, context = c_int(), c_void_p()
    call("cuInit", 0)
    call("cuDeviceGet", byref(device), index)
    call("cuDevicePrimaryCtxRetain", byref(context), device)
    return context


@contextmanager
def on_device(device: torch.device) -> Iterator[None]:
    call("cuCtxPushCurrent_v2", _primary_context(device.index))
    try:
        yield
    finally:
        call("cuCtxPopCurrent_v2", byref(c_void_p()))


class CudaKernel:
    def __init__(self, cubin: Path, kernel: Specialisation, device: torch.device) -> None:
        self._kernel, self._device, self._function = kernel, device, c_void_p()
        module = c_void_p()
        with on_device(device):
            call("cuModuleLoadData", byref(module), cubin.read_bytes())
            call("cuModuleGetFunction", byref(self._function), module, kernel.name.encode())
            call("cuFuncSetAttribute", self._function, _MAX_DYNAMIC_SHARED_BYTES, kernel.shared_bytes)

    def launch(self, blocks: int, params: ctypes.Structure, *, overlapping: bool = False) -> None:
        """An `overlapping` kernel may start before the one before it ends, and waits for that by itself."""
        stream = torch.cuda.current_stream(self._device).cuda_stream
        shape = (blocks, 1, 1, self._kernel.threads, 1, 1, self._kernel.shared_bytes)
        config = _LaunchConfig(shape, stream, ctypes.addressof(_OVERLAP_ATTRIBUTE), overlapping)
        arguments = (c_void_p * 1)(ctypes.addressof(params))
        with on_device(self._device):
            call("cuLaunchKernelEx", byref(config), self._function, arguments, None)
