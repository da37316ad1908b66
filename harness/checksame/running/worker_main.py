"""The inside of a worker process: runs a job, sends what it yields, and shows which call is under way."""

import faulthandler
import fcntl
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

from checksame.compilers import is_compiling_code
from checksame.errors import ChecksameError, UnavailableError
from checksame.running.streams import tolerate_write_errors
from checksame.running.watchdog import Status

_NOT_THE_KERNEL = (str(Path(__file__).parents[1]), os.path.dirname(os.__file__), "site-packages", "<")
_SAMPLE_SECONDS = 0.2


class Link:
    """A job's connection to the parent process."""

    def __init__(self, pipe: Connection, status: Status) -> None:
        self._pipe, self._status = pipe, status

    def receive(self) -> Any:
        """Wait for what the parent passes to `Worker.send`."""
        return self._pipe.recv()

    def note_call(self, step: str | None, backend: int = 1, name: str = "") -> None:
        """Say that a call into a kernel begins, or with None that it has ended. The parent times each."""
        status = self._status
        status.calls += 1
        status.backend, status.compiling_at, status.place = backend, 0.0, b""
        status.name = name.encode(errors="replace")[-127:]
        status.step = (step or "").encode()


def main(
    pipe: Connection,
    lifeline: Connection,
    status: Status,
    log: str,
    environment: dict[str, str],
    job: Callable[[Link], Iterator[Any]],
) -> None:
    """Send each value that `job` yields; then None, or the exception that ended it."""
    _die_with_parent(lifeline)
    tolerate_write_errors()  # or a kernel that prints would fail
    os.environ.clear()
    os.environ.update(environment)
    multiprocessing.current_process().daemon = False  # a kernel's compiler may have processes of its own
    threading.Thread(target=_sample_stack, args=(status, threading.get_ident()), daemon=True).start()
    with open(log, "w") as crashes, suppress(BrokenPipeError):
        faulthandler.enable(crashes, all_threads=False)
        try:
            for message in job(Link(pipe, status)):
                with suppress(ValueError):  # a kernel has closed it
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


def _die_with_parent(lifeline: Connection) -> None:
    """Have the system kill this process and its children when the parent's end of `lifeline` closes.

    That works even if the parent is killed while a kernel holds the GIL. The new session also keeps Ctrl-C
    from reaching the kernel: the parent handles it.
    """
    os.setsid()
    with suppress(OSError, AttributeError):  # only Linux has F_SETSIG; elsewhere `_sample_stack` does this
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def _sample_stack(status: Status, main_thread: int) -> None:
    """Keep noting where the kernel is, and whether it is compiling or has just imported a module."""
    parent, modules = multiprocessing.parent_process(), len(sys.modules)
    while parent and parent.is_alive():
        time.sleep(_SAMPLE_SECONDS)
        importing, modules = len(sys.modules) != modules, len(sys.modules)
        if status.step:
            stack = traceback.walk_stack(sys._current_frames()[main_thread])
            frames = [(frame.f_code.co_filename, line) for frame, line in stack]
            importing = importing and any(file.startswith("<frozen importlib") for file, _ in frames)
            compiling = importing or any(is_compiling_code(file) for file, _ in frames)
            status.compiling_at = time.monotonic() if compiling else 0.0
            status.place = kernel_place(frames).encode(errors="replace")[:255]
    os.killpg(0, signal.SIGKILL)
