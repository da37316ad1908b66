"""Starts worker processes from a fork server that has imported torch but used neither GPU nor threads.

A new worker then costs only a fork. This module imports no torch, so the server's import of it can run in
parallel with the caller's.
"""

import multiprocessing
import sys
from collections.abc import Callable
from multiprocessing import forkserver
from multiprocessing.process import BaseProcess
from types import ModuleType
from typing import Any

CONTEXT = multiprocessing.get_context("forkserver")
WORKER_NAME = "checksame-worker"


def warm_up() -> None:
    """Start the fork server, without waiting for it."""
    CONTEXT.set_forkserver_preload(["checksame.running.isolation"])
    forkserver.ensure_running()


def start(target: Callable[..., None], *arguments: Any) -> BaseProcess:
    """Start a process. It does not import the caller's main script, so that needs no `__main__` guard."""
    warm_up()
    process = CONTEXT.Process(target=target, name=WORKER_NAME, args=arguments, daemon=True)
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        process.start()
    finally:
        sys.modules["__main__"] = main
    return process
