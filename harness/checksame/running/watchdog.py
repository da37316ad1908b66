"""Times the call that a worker is in, and tells a hang from a wait for a compiler."""

import ctypes
import sys
import time
from contextlib import suppress
from pathlib import Path

from checksame.compilers import is_compiler

_LONGEST_COMPILE = 1800.0
_LONGEST_GAP = 1.0  # between two polls; nothing is known of what the worker did in a longer one
_STALE_SAMPLE = 120.0  # a compiler that holds the GIL stops the samples, and so may a hang just after it
_SCAN_SECONDS = 0.3  # between two looks at the worker's child processes
_FIRST_NOTICE, _LATER_NOTICES = 15.0, 60.0


class Status(ctypes.Structure):
    """What a worker is doing. It lies in shared memory, so the parent can read it after a crash."""

    _fields_ = (
        ("backend", ctypes.c_int),  # the number, from 1, of the backend that was called last
        ("name", ctypes.c_char * 128),  # of that backend
        ("step", ctypes.c_char * 32),  # the call under way; empty between calls
        ("calls", ctypes.c_long),
        ("compiling_at", ctypes.c_double),  # when a sample of this call last showed a compiler or an import
        ("place", ctypes.c_char * 256),  # file and line of the kernel's own code at the last sample
    )


class Watchdog:
    """Watches one worker from its parent. `group` is the worker's process group."""

    def __init__(self, status: Status, group: int) -> None:
        self._status, self._group = status, group
        self.slowest_call = 0.0  # seconds, without compiling; accurate to a poll or two
        self._polled_at = time.monotonic()
        self._start_call()

    def _start_call(self) -> None:
        self._call, self._children = self._status.calls, list[str]()
        # Seconds of this call: since it last compiled, while it compiled, and in all.
        self._running = self._compiling = self._total = 0.0
        self._next_scan, self._next_notice = _SCAN_SECONDS, _FIRST_NOTICE

    def is_overdue(self, timeout: float) -> bool:
        """Return whether the call under way has run for more than `timeout`, compiling aside. Poll often."""
        status, now = self._status, time.monotonic()
        passed, self._polled_at = min(now - self._polled_at, _LONGEST_GAP), now
        if status.calls != self._call or not status.step:
            self._start_call()
            return False
        self._total += passed
        if self._total >= self._next_scan or self._running + passed > timeout:
            self._children, self._next_scan = _programs_in(self._group), self._total + _SCAN_SECONDS
        sampled = status.compiling_at and now - status.compiling_at < _STALE_SAMPLE
        if (sampled or any(map(is_compiler, self._children))) and self._compiling < _LONGEST_COMPILE:
            self._running, self._compiling = 0.0, self._compiling + passed
        else:
            self._running += passed
        self.slowest_call = max(self.slowest_call, self._running)
        if self._total >= self._next_notice and self._running <= timeout:
            self._next_notice += _LATER_NOTICES
            self._give_notice(timeout)
        return self._running > timeout

    def describe_hang(self, timeout: float) -> str:
        limit = (
            f"{timeout:.3g} s" if self._compiling < _LONGEST_COMPILE else f"{self._total:.0f} s of compiling"
        )
        return f"{self._status.step.decode()} gave no result within {limit}{self._whereabouts()}"

    def _give_notice(self, timeout: float) -> None:
        doing, limit = ("running", timeout) if self._running else ("compiling or importing", _LONGEST_COMPILE)
        call = f"{self._status.name.decode(errors='replace')}: {self._status.step.decode()} is still {doing}"
        if not self._status.backend:
            call = "the backends are still loading"
        notice = f"{call} after {self._total:.0f} s of at most {limit:.4g}{self._whereabouts()}"
        print(f"checksame: {ascii(notice)[1:-1]}", file=sys.stderr, flush=True)

    def _whereabouts(self) -> str:
        place = f" ({self._status.place.decode(errors='replace')})" if self._status.place else ""
        programs = ", ".join(list(dict.fromkeys(self._children))[:3])
        return f"{place}, while it waits for {programs}" if programs else place


def _programs_in(group: int) -> list[str]:
    """Return the names of a process group's live members, other than its leader."""
    programs = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, ValueError):  # it has just ended
            name, _, rest = stat.read_text(errors="replace").partition("(")[2].rpartition(")")
            state, _, its_group = rest.split()[:3]
            if int(its_group) == group != int(stat.parent.name) and state != "Z":
                programs.append(name)
    return programs
