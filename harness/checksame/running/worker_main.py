"""The inside of a worker process: runs a job, sends what it yields, and shows which call is under way."""

import ctypes
import faulthandler
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from checksame.errors import ChecksameError, UnavailableError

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
    """What the worker is doing. It lies in shared memory, so the parent can read it after a crash."""

    _fields_ = (
        ("backend", ctypes.c_int),  # the number, from 1, of the backend that was called last
        ("step", ctypes.c_char * 32),  # the call under way; empty between calls
        ("calls", ctypes.c_long),
        ("compiling_at", ctypes.c_double),  # when a sample of this call's stack last showed a compiler
        ("place", ctypes.c_char * 256),  # file and line of the kernel's own code at the last sample
    )


class Link:
    """A job's connection to the parent process."""

    def __init__(self, pipe: Connection, status: Status) -> None:
        self._pipe, self._status = pipe, status

    def receive(self) -> Any:
        """Wait for what the parent passes to `Worker.send`."""
        return self._pipe.recv()

    def note_call(self, step: str | None, backend: int = 1) -> None:
        """Say that a call into a kernel begins, or with None that it has ended. The parent times each."""
        status = self._status
        status.calls += 1
        status.backend, status.compiling_at, status.place = backend, 0.0, b""
        status.step = (step or "").encode()


def main(
    pipe: Connection,
    status: Status,
    log: str,
    environment: dict[str, str],
    job: Callable[[Link], Iterator[Any]],
) -> None:
    """Send each value that `job` yields; then None, or the exception that ended it."""
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.current_process().daemon = False  # a kernel's compiler may have processes of its own
    signal.signal(signal.SIGINT, lambda *_: None)  # the parent handles Ctrl-C
    threading.Thread(target=_sample_stack, args=(status, threading.get_ident()), daemon=True).start()
    with open(log, "w") as crashes, suppress(BrokenPipeError):
        faulthandler.enable(crashes, all_threads=False)
        try:
            for message in job(Link(pipe, status)):
                sys.stdout.flush()
                pipe.send(message)
            pipe.send(None)
        except Exception as error:
            pipe.send(picklable(error))


def picklable(error: Exception) -> Exception:
    """Return a stand-in that can be sent to the parent. An unexpected error keeps its traceback as text."""
    if isinstance(error, UnavailableError):
        return UnavailableError(str(error))
    if isinstance(error, ChecksameError):
        return ChecksameError(str(error))
    return RuntimeError(f"in the worker process:\n{''.join(traceback.format_exception(error))}")


def kernel_place(frames: list[tuple[str, int]]) -> str:
    """Return "file:line" of the first frame that is in no library. `frames` start with the innermost."""
    own = ((file, line) for file, line in frames if not any(part in file for part in _NOT_THE_KERNEL))
    return next((f"{Path(file).name}:{line}" for file, line in own), "")


def _sample_stack(status: Status, main_thread: int) -> None:
    parent = multiprocessing.parent_process()
    while parent and parent.is_alive():
        time.sleep(_SAMPLE_SECONDS)
        if status.step:
            stack = traceback.walk_stack(sys._current_frames()[main_thread])
            frames = [(frame.f_code.co_filename, line) for frame, line in stack]
            compiling = any(part in file for file, _ in frames for part in _COMPILERS)
            status.compiling_at = time.monotonic() if compiling else 0.0
            status.place = kernel_place(frames).encode(errors="replace")[:255]
    os._exit(1)
