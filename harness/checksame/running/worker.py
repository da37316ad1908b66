"""A worker process, as its parent sees it. Checks, the fuzzer, the benchmark and mutants all run in these.

A worker runs one job: a generator that takes a `Link`. The parent receives what the job yields, and learns
of a crash or a hang through `WorkerLost`. This module imports no torch.
"""

import os
import re
import signal
import tempfile
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Literal

from checksame.running import forking
from checksame.running.watchdog import Status, Watchdog
from checksame.running.worker_main import Link, kernel_place, main

_POLL_SECONDS = 0.1


class WorkerLost(Exception):
    """The worker crashed, hung or was killed.

    `backend` is the 1-based index of the backend that it called last, or 0 for none.
    """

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
        # Nothing is sent on the lifeline. The worker dies when it closes, however this process ends.
        lifeline = forking.CONTEXT.Pipe(duplex=False)
        arguments = (other_end, lifeline[0], self._status, self._log, dict(os.environ), job)
        self._process = forking.start(main, *arguments)
        other_end.close()
        self.watchdog = Watchdog(self._status, self._process.pid or 0)
        self.close = weakref.finalize(self, _end, self._process, lifeline, self._log)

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
        return self.watchdog.is_overdue(timeout)

    @staticmethod
    def wait_for_any(workers: Iterable["Worker"]) -> None:
        """Wait until one of the workers has sent something, or it is time to poll again."""
        wait([worker._pipe for worker in workers], _POLL_SECONDS)

    def receive(self, timeout: float) -> Any:
        """Return the job's next value, or raise its exception. `timeout` is for each call of a kernel."""
        while not self.ready(timeout):
            self.wait_for_any([self])
        if not self._pipe.poll():
            if not self._process.is_alive():
                raise self._death()
            raise WorkerLost(self.watchdog.describe_hang(timeout), "hang", self.last_backend)
        try:
            message = self._pipe.recv()
        except (EOFError, OSError):
            raise self._death() from None
        if isinstance(message, Exception):
            raise message
        return message

    def _death(self) -> WorkerLost:
        self._process.join(10)
        code, step = self._process.exitcode or 0, self._status.step.decode()
        how = f"died of {_signal_name(-code)}" if code < 0 else f"exited with status {code}"
        frames = re.findall(r'File "(.+)", line (\d+)', Path(self._log).read_text(errors="replace"))
        if place := kernel_place([(file, int(line)) for file, line in frames]):
            how += f" ({place})"
        message = f"the process {how}"
        if step and self.last_backend:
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


def _end(process: BaseProcess, lifeline: tuple[Connection, Connection], log: str) -> None:
    """Kill a worker and the processes that it started."""
    lifeline[1].close()
    if process.is_alive() and process.pid:
        with suppress(OSError):  # it may not have its own group yet
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
    process.join(10)
    lifeline[0].close()
    Path(log).unlink(missing_ok=True)
