"""A worker process, as its parent sees it. Checks, the fuzzer, the benchmark and mutants all run in these.

A worker runs one job: a generator that takes a `Link`. The parent receives what the job yields, and learns
of a crash or a hang through `WorkerLost`. This module imports no torch.
"""

import os
import re
import signal
import tempfile
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Literal

from checksame.running import forking
from checksame.running.worker_main import Link, Status, kernel_place, main

_POLL_SECONDS = 0.1
_LONGEST_GAP = 1.0  # between two polls; nothing is known of what the worker did in a longer one
_LONGEST_COMPILE = 1800.0
_STALE_SAMPLE = 120.0  # a compiler that holds the GIL stops the samples, and so may a hang just after it


class WorkerLost(Exception):
    """The worker crashed, hung or was killed. `backend` numbers the one it called last, from 1; or is 0."""

    def __init__(
        self, message: str, how: Literal["crash", "hang", "killed"] = "crash", backend: int = 0
    ) -> None:
        super().__init__(message)
        self.how, self.backend = how, backend


class Worker:
    """Starts `job` in a new process at once. `close` ends the process."""

    def __init__(self, job: Callable[[Link], Iterator[Any]]) -> None:
        self._status = forking.CONTEXT.RawValue(Status)
        self._pipe, other_end = forking.CONTEXT.Pipe()
        handle, self._log = tempfile.mkstemp(prefix="checksame-", suffix=".log")
        os.close(handle)
        self._process = forking.start(main, other_end, self._status, self._log, dict(os.environ), job)
        other_end.close()
        self.slowest_call = 0.0  # seconds, without compiling; accurate to a poll or two
        self._call, self._polled_at = -1, time.monotonic()
        self._running = self._compiling = 0.0  # seconds of that call
        self.close = weakref.finalize(self, _end, self._process, self._log)

    @property
    def last_backend(self) -> int:
        return int(self._status.backend)

    def send(self, message: Any) -> None:
        with suppress(OSError):  # `receive` will tell how it died
            self._pipe.send(message)

    def ready(self, timeout: float) -> bool:
        """Return whether `receive` would end at once. Poll often: the polls time each call of a kernel."""
        if self._pipe.poll() or not self._process.is_alive():  # its own children may hold the pipe open
            return True
        status, now = self._status, time.monotonic()
        passed, self._polled_at = min(now - self._polled_at, _LONGEST_GAP), now
        compiling = status.compiling_at and now - status.compiling_at < _STALE_SAMPLE
        if status.calls != self._call or not status.step:
            self._call, self._running, self._compiling = status.calls, 0.0, 0.0
        elif compiling and self._compiling < _LONGEST_COMPILE:
            self._running, self._compiling = 0.0, self._compiling + passed
        else:
            self._running += passed
        self.slowest_call = max(self.slowest_call, self._running)
        return self._running > timeout

    @staticmethod
    def wait_for_any(workers: Iterable["Worker"]) -> None:
        """Wait until one of the workers has sent something, or it is time to poll again."""
        wait([worker._pipe for worker in workers], _POLL_SECONDS)

    def receive(self, timeout: float) -> Any:
        """Return the job's next value, or raise its exception. `timeout` is for each call of a kernel."""
        while not self.ready(timeout):
            self.wait_for_any([self])
        if not self._pipe.poll():
            raise self._hang(timeout) if self._process.is_alive() else self._death()
        try:
            message = self._pipe.recv()
        except (EOFError, OSError):
            raise self._death() from None
        if isinstance(message, Exception):
            raise message
        return message

    def _hang(self, timeout: float) -> WorkerLost:
        status = self._status
        place = f" ({status.place.decode(errors='replace')})" if status.place else ""
        message = f"{status.step.decode()} gave no result within {timeout:.3g} s{place}"
        return WorkerLost(message, "hang", status.backend)

    def _death(self) -> WorkerLost:
        self._process.join(10)
        code, step = self._process.exitcode or 0, self._status.step.decode()
        how = f"died of {_signal_name(-code)}" if code < 0 else f"exited with status {code}"
        frames = re.findall(r'File "(.+)", line (\d+)', Path(self._log).read_text(errors="replace"))
        if place := kernel_place([(file, int(line)) for file, line in frames]):
            how += f" ({place})"
        message = f"the process {how}"
        if step:
            message = f"in {step}, {message}"
        elif self._status.backend:
            message += " after the kernel had returned"
        if code == -signal.SIGKILL:
            message += ", which is how the system ends one that takes too much memory"
        return WorkerLost(message, "killed" if code == -signal.SIGKILL else "crash", self._status.backend)


def run_in_worker(job: Callable[[Link], Iterator[Any]], timeout: float) -> Generator[Any, None, None]:
    """Yield what `job` yields in a new worker. Closing the generator ends the worker."""
    with closing(Worker(job)) as worker:
        yield from iter(lambda: worker.receive(timeout), None)


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"


def _end(process: BaseProcess, log: str) -> None:
    if process.is_alive():
        process.kill()
    process.join(10)
    Path(log).unlink(missing_ok=True)
