"""The worker process: it holds the backends, answers calls, and shows its parent what it is doing."""

import ctypes
import faulthandler
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from checksame.backends import Contract
from checksame.errors import ChecksameError, UnavailableError
from checksame.running.runner import Runner, Setup

# A call with one of these in its Python stack is compiling or loading, which is no hang.
_COMPILERS = (
    *(
        "/subprocess.py",
        "/filelock/",
        "<frozen importlib",
        "/checksame_kernels/runtime/build.py",
        "/cpp_extension.py",
    ),
    *("/triton/compiler/", "/triton/runtime/autotuner.py", "/flashinfer/jit/", "/tvm_ffi/cpp/", "/nvrtc"),
    *("/torch/_dynamo/convert_frame.py", "/torch/_inductor/compile_fx.py", "/numba/core/compiler.py"),
    *(
        "/cupy/cuda/compiler.py",
        "/cutlass/base_dsl/compiler.py",
        "/tilelang/engine/",
        "/jax/_src/compiler.py",
    ),
)
_NOT_THE_KERNEL = (str(Path(__file__).parents[1]), os.path.dirname(os.__file__), "site-packages", "<")
_SAMPLE_SECONDS = 0.2


class Status(ctypes.Structure):
    """In shared memory, so that it outlives a crash."""

    _fields_ = (
        ("backend", ctypes.c_int),  # the place, from 1, of the one called last
        ("step", ctypes.c_char * 32),  # the call under way; empty between calls
        ("calls", ctypes.c_long),
        ("compiling_at", ctypes.c_double),  # when the last sample of this call's stack showed a compiler
        ("place", ctypes.c_char * 256),  # file and line of the kernel's own code at that sample
    )


def own_place(frames: list[tuple[str, int]]) -> str:
    """Of frames from the innermost outwards, the first that is no library's."""
    own = ((file, line) for file, line in frames if not any(part in file for part in _NOT_THE_KERNEL))
    return next((f"{Path(file).name}:{line}" for file, line in own), "")


def serve(parent: Connection, status: Status, log: str, environment: dict[str, str], options: Any) -> None:
    """Sends the Setup, and then (value, whether the GPU is lost) for each (function, arguments)."""
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.current_process().daemon = False  # a kernel's compiler may have processes of its own
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the parent to answer
    threading.Thread(target=_watch, args=(status, threading.get_ident()), daemon=True).start()
    with open(log, "w") as crashes, suppress(EOFError, BrokenPipeError):
        faulthandler.enable(crashes, all_threads=False)
        try:
            runner = Runner(**options)
        except Exception as error:
            parent.send((_plain_error(error), False))
            return
        for place, info in enumerate(runner.backends, start=1):
            runner.backend(info.name).on_call = partial(_note_call, status, place)
        parent.send((_plain_setup(runner.setup), False))
        while True:
            function, arguments = parent.recv()
            try:
                answer = function(runner, *arguments)
            except Exception as error:
                answer = _plain_error(error)
                runner.gpu_is_lost("a kernel")
            sys.stdout.flush()
            parent.send((answer, bool(runner.broken)))


def _note_call(status: Status, place: int, step: str | None) -> None:
    status.calls += 1
    status.backend, status.compiling_at, status.place, status.step = place, 0.0, b"", (step or "").encode()


def _watch(status: Status, main_thread: int) -> None:
    parent = multiprocessing.parent_process()
    while parent and parent.is_alive():
        time.sleep(_SAMPLE_SECONDS)
        if status.step:
            frames = _stack(main_thread)
            compiling = any(part in file for file, _ in frames for part in _COMPILERS)
            status.compiling_at = time.monotonic() if compiling else 0.0
            status.place = own_place(frames).encode(errors="replace")[:255]
    os._exit(1)


def _stack(thread: int) -> list[tuple[str, int]]:
    frames = traceback.walk_stack(sys._current_frames()[thread])
    return [(frame.f_code.co_filename, line) for frame, line in frames]


def _plain_error(error: Exception) -> Exception:
    if isinstance(error, UnavailableError):
        return UnavailableError(str(error))
    if isinstance(error, ChecksameError):
        return ChecksameError(str(error))
    return RuntimeError(f"in the worker process:\n{''.join(traceback.format_exception(error))}")


def _plain_setup(setup: Setup) -> Setup:
    """A contract's `declines` is the backend's own code, and stays here."""
    backends = [replace(info, contract=_plain_contract(info.contract)) for info in setup.backends]
    return replace(setup, backends=backends)


def _plain_contract(contract: Contract) -> Contract:
    lists = {name: getattr(contract, name) for name in ("head_dims", "page_sizes", "groups", "same_bits")}
    plain: dict[str, Any] = {name: tuple(items) for name, items in lists.items() if items is not None}
    return replace(contract, declines=None, **plain)
