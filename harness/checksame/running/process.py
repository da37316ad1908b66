"""The parent's end of one worker process: it asks, waits, and says how the worker was lost."""

import os
import re
import signal
import tempfile
import time
import weakref
from collections.abc import Iterable
from contextlib import suppress
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, Literal

from checksame.running import forking
from checksame.running.worker import Status, own_place, serve

_POLL_SECONDS = 0.1
_LONGEST_GAP = 1.0  # between two looks; of a longer one it is not known what the worker did
_LONGEST_COMPILE = 1800.0
_STALE_SAMPLE = 120.0  # a compiler that holds the GIL stops the samples, and so may a hang just after it


class Lost(Exception):
    """The worker is gone. `backend` is the place, from 1, of the one that it called last; or 0."""

    def __init__(self, how: Literal["crash", "hang", "killed"], message: str, backend: int) -> None:
        super().__init__(message)
        self.how, self.backend = how, backend


class Worker:
    """Starts loading its backends at once; the first `answer` is the Setup."""

    def __init__(self, options: dict[str, Any]) -> None:
        self._status = forking.CONTEXT.RawValue(Status)
        self._pipe, other_end = forking.CONTEXT.Pipe()
        handle, self._log = tempfile.mkstemp(prefix="checksame-", suffix=".log")
        os.close(handle)
        arguments = (other_end, self._status, self._log, dict(os.environ), options)
        self._process = forking.start(serve, *arguments)
        other_end.close()
        self.slowest_call = 0.0  # that returned, compiling aside; to within a poll or two
        self._call, self._looked_at = -1, time.monotonic()
        self._running = self._compiling = 0.0  # seconds of that call
        self.close = weakref.finalize(self, _end, self._process, self._log)

    @property
    def last_backend(self) -> int:
        return int(self._status.backend)

    def ask(self, function: Any, arguments: tuple[Any, ...]) -> None:
        with suppress(OSError):  # `answer` tells how it died
            self._pipe.send((function, arguments))

    def done(self, timeout: float) -> bool:
        """Whether `answer` would end at once. Ask often: these looks time each call against `timeout`."""
        if self._pipe.poll() or not self._process.is_alive():  # its own children may hold the pipe open
            return True
        status, now = self._status, time.monotonic()
        passed, self._looked_at = min(now - self._looked_at, _LONGEST_GAP), now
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
        """Until one has answered, or it is time to look again."""
        wait([worker._pipe for worker in workers], _POLL_SECONDS)

    def answer(self, timeout: float) -> tuple[Any, bool]:
        """The value, which may be an exception, and whether the GPU is lost."""
        while not self.done(timeout):
            self.wait_for_any([self])
        if not self._pipe.poll():
            raise self._hang(timeout) if self._process.is_alive() else self._death()
        try:
            answer: tuple[Any, bool] = self._pipe.recv()
        except (EOFError, OSError):
            raise self._death() from None
        return answer

    def _hang(self, timeout: float) -> Lost:
        status = self._status
        place = f" ({status.place.decode(errors='replace')})" if status.place else ""
        return Lost(
            "hang", f"{status.step.decode()} gave no result within {timeout:.3g} s{place}", status.backend
        )

    def _death(self) -> Lost:
        self._process.join(10)
        code, step = self._process.exitcode or 0, self._status.step.decode()
        how = f"died of {_signal_name(-code)}" if code < 0 else f"exited with status {code}"
        frames = re.findall(r'File "(.+)", line (\d+)', Path(self._log).read_text(errors="replace"))
        if place := own_place([(file, int(line)) for file, line in frames]):
            how += f" ({place})"
        if step:
            message = f"in {step}, the process {how}"
        else:
            message = f"the process {how}" + " after the kernel had returned" * bool(self._status.backend)
        return Lost("killed" if code == -signal.SIGKILL else "crash", message, self._status.backend)


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"


def _end(process: BaseProcess, log: str) -> None:
    if process.is_alive():
        process.kill()
    process.join(10)
    Path(log).unlink(missing_ok=True)
