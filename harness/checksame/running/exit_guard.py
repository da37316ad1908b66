"""Keeps a kernel that runs in the caller's process from ending it with status 0, which reads as a pass."""

import ctypes
import multiprocessing
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from checksame.running.forking import WORKER_NAME

_real_exit = os._exit
_libc = ctypes.CDLL(None)
_guarded: list[tuple[int, int]] = []  # the process and the thread, while a guard is active


def _exit(status: int) -> NoReturn:
    """Stands in for os._exit. A SystemExit from a kernel becomes a finding."""
    if _guarded and _guarded[0] == (os.getpid(), threading.get_ident()):
        raise SystemExit(f"os._exit({status}) was called")
    _end_unfinished(None)
    _real_exit(status)


def _end_unfinished(_: object) -> None:
    if _guarded and _guarded[0][0] == os.getpid():
        os.write(2, b"checksame: a kernel ended the process before there was a verdict\n")
        _real_exit(2)


_AT_C_EXIT = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(_end_unfinished)


@contextmanager
def exit_guard() -> Iterator[None]:
    """Turn os._exit into an exception, and make C's exit() end the process with status 2.

    This does nothing in a worker process, since its parent detects both.
    """
    if _guarded or multiprocessing.current_process().name == WORKER_NAME:
        yield
        return
    _guarded.append((os.getpid(), threading.get_ident()))
    os._exit = _exit
    _libc["__cxa_atexit"](_AT_C_EXIT, None, _AT_C_EXIT)
    try:
        yield
    finally:
        _guarded.clear()
        os._exit = _real_exit
        _libc["__cxa_finalize"](_AT_C_EXIT)  # the only way to unregister it; it now does nothing
