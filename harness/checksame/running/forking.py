"""Starts worker processes from a server that has imported torch, and has touched neither GPU nor threads.

A new worker then costs a fork. This module imports no torch, so the server can start beside that import.
"""

import multiprocessing
import sys
from collections.abc import Callable
from multiprocessing import forkserver
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any

CONTEXT = multiprocessing.get_context("forkserver")


def warm_up() -> None:
    """Returns at once."""
    CONTEXT.set_forkserver_preload(["checksame.running.worker"])
    forkserver.ensure_running()


def start(target: Callable[..., None], *arguments: Any) -> BaseProcess:
    """The worker does not run the caller's main script again, so that needs no `__main__` guard."""
    warm_up()
    process = CONTEXT.Process(target=target, args=arguments, daemon=True)
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        process.start()
    finally:
        sys.modules["__main__"] = main
    return process
