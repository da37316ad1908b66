"""Gives a kernel ready to launch, on a GPU or emulated."""

import copy
import ctypes
import threading
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path

import torch

from checksame_kernels.errors import LaunchError
from checksame_kernels.runtime.build import HOST, Specialisation, build_kernel, sources_in_use
from checksame_kernels.runtime.chips import chip_of
from checksame_kernels.runtime.driver import CudaKernel

_recording: ContextVar[list[Callable[[], None]] | None] = ContextVar("recording", default=None)
_emulator_lock = threading.Lock()


class EmulatedGraph:
    """A CPU's stand-in for a CUDA graph: launches inside `with` are recorded, not run.

    As with a real graph, it keeps addresses, so the caller keeps the wrapper and all tensors alive.
    """

    def __init__(self) -> None:
        self._launches: list[Callable[[], None]] = []

    def __enter__(self) -> "EmulatedGraph":
        self._token = _recording.set(self._launches)
        return self

    def __exit__(self, *_: object) -> None:
        _recording.reset(self._token)

    def replay(self) -> None:
        for launch in self._launches:
            launch()


def is_capturing(device: torch.device) -> bool:
    if device.type == "cpu":
        return _recording.get() is not None
    if device.index == torch.cuda.current_device():
        return torch.cuda.is_current_stream_capturing()
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


class EmulatedKernel:
    def __init__(self, library: Path, name: str) -> None:
        self._name = name
        self._entry = ctypes.CDLL(str(library)).launch
        self._entry.restype = ctypes.c_char_p

    def launch(self, blocks: int, params: ctypes.Structure, *, overlapping: bool = False) -> None:
        if (recording := _recording.get()) is not None:
            recording.append(partial(self.launch, blocks, copy.copy(params)))
            return
        with _emulator_lock:
            failure = self._entry(blocks, ctypes.byref(params))
        if failure:
            raise LaunchError(f"the emulated kernel {self._name} failed: {failure.decode()}")


Kernel = CudaKernel | EmulatedKernel


def load(kernel: Specialisation, device: torch.device) -> Kernel:
    return _load(kernel, device, sources_in_use.get())


@cache
def _load(kernel: Specialisation, device: torch.device, _sources: Path) -> Kernel:
    arch = chip_of(device).arch
    path = build_kernel(kernel, arch)
    return EmulatedKernel(path, kernel.name) if arch == HOST else CudaKernel(path, kernel, device)
