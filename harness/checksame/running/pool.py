"""Runs a stream of cases on several worker processes at once, and gives the results in the stream's order."""

import math
import os
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass

from checksame.checks.results import CaseResult
from checksame.problem import Case
from checksame.problem.memory import has_vast_pool
from checksame.running.isolation import IsolatedRunner, wait_for_any
from checksame.running.runner import Runner

WORKER_BYTES = 8 << 30  # of a GPU's memory that a worker may hold, vast pools aside
_PATIENCE = 20  # times the slowest call so far: a slow kernel is not a hung one
_CASES_ON_ONE_WORKER = 8  # before others start, so that what a kernel builds at first use is built once
_MOST_AHEAD = 32  # results for each worker that may wait for an earlier one
_MOST_ON_A_GPU = 6


@dataclass
class _Job:
    case: Case
    runner: IsolatedRunner
    collect: Callable[[], CaseResult]
    ran: CaseResult | None = None

    @property
    def holds_its_runner(self) -> bool:
        """After a failure the worker rests, so that it is examined in the state that gave it."""
        return self.ran is None or bool(self.ran.with_outcome("fail"))


def default_jobs(runner: Runner) -> int:
    """On a GPU the host sets the pace, so several workers share it, as far as its memory allows."""
    if not isinstance(runner, IsolatedRunner):
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if runner.device.type == "cpu":
        return min(2, cores)
    return max(1, min(_MOST_ON_A_GPU, cores // 2, int(runner.free_bytes / (1.5 * WORKER_BYTES))))


def run_all(
    runner: Runner,
    cases: Iterator[Case],
    only: Collection[str],
    jobs: int = 1,
    wanted: Callable[[], float] = lambda: math.inf,
) -> Generator[tuple[Runner, CaseResult], None, None]:
    """Yield each case's result, unexplained, with the runner that gave it.

    After a failure that runner is idle, so the caller may use it. `only` names the backends, and may lose
    members on the way. `wanted` says how many more results the caller needs at least; no more cases than
    that are under way. A runner without a worker process takes all cases itself.
    """
    if not isinstance(runner, IsolatedRunner):
        while wanted() > 0 and (case := next(cases, None)):
            yield runner, runner.run(case, list(only), explain=False)
        return
    with closing(_WorkerPool(runner, jobs)) as pool:
        yield from pool.results(cases, only, wanted)


class _WorkerPool:
    def __init__(self, first: IsolatedRunner, jobs: int) -> None:
        self._runners, self._jobs = [first], jobs
        self._queue: deque[_Job] = deque()
        self._given = 0

    def results(
        self, cases: Iterator[Case], only: Collection[str], wanted: Callable[[], float]
    ) -> Iterator[tuple[Runner, CaseResult]]:
        upcoming = next(cases, None)
        while (upcoming and wanted() > 0) or self._queue:
            self._collect()
            for runner in self._idle():
                if upcoming and len(self._queue) < wanted() and self._has_room_for(upcoming):
                    collect = runner.submit(upcoming, list(only), explain=False)
                    self._queue.append(_Job(upcoming, runner, collect))
                    upcoming = next(cases, None)
            if ran := self._queue[0].ran:
                yield self._queue.popleft().runner, ran
                self._given += 1
                if self._given == _CASES_ON_ONE_WORKER and upcoming and wanted() > 0:
                    self._runners += self._runners[0].others(self._jobs - 1)
            else:
                wait_for_any([job.runner for job in self._queue if job.ran is None])

    def _collect(self) -> None:
        slowest = max(runner.slowest_call for runner in self._runners)
        for job in self._queue:
            job.runner.timeout = max(job.runner.timeout, _PATIENCE * slowest)
            if job.ran is None and job.runner.done():
                job.ran = job.collect()

    def _idle(self) -> list[IsolatedRunner]:
        taken = [job.runner for job in self._queue if job.holds_its_runner]
        return [runner for runner in self._runners if runner not in taken]

    def _has_room_for(self, case: Case) -> bool:
        """One vast pool at a time."""
        busy = any(job.ran is None and has_vast_pool(job.case) for job in self._queue)
        return len(self._queue) < _MOST_AHEAD * self._jobs and not (busy and has_vast_pool(case))

    def close(self) -> None:
        first, *others = self._runners
        for runner in others:
            runner.close()
        if any(job.runner is first and job.ran is None for job in self._queue):
            first.close()  # or its answer would be taken for the next call's
