"""Runs a stream of cases on several worker processes at once, and gives the results in order."""

import math
import os
import time
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Protocol

from checksame.checks.results import CaseResult
from checksame.problem import Case
from checksame.problem.memory import has_vast_pool
from checksame.problem.size import memory_needed
from checksame.running.isolation import IsolatedRunner, wait_for_any
from checksame.running.runner import Runner

WORKER_BYTES = 6 << 30  # of a GPU's memory that a worker may hold, vast pools aside
_PATIENCE = 20  # times the slowest call so far: a slow kernel is not a hung one
_CASES_ON_ONE_WORKER = 8  # before others start, so that what a kernel builds at first use is built once
_MOST_AHEAD = 32  # results for each worker that may wait for an earlier one
_LONGEST_WAIT = 1.0  # seconds that they wait for it; it may be compiling
_MOST_ON_A_GPU = 8


class Supply(Protocol):
    """Chooses each worker's next case."""

    def take(self, runner: Runner) -> Case | None:
        """Return the next case for an idle runner, or None if there are no more."""

    def prepare(self) -> None:
        """Prepare later cases. The pool calls this while the workers are busy."""

    def note(self, runner: Runner, ran: CaseResult) -> bool:
        """See a result before that runner's next `take`. Return whether to pass it on to the caller."""


@dataclass
class _Listed:
    """Supplies the same stream of cases to whichever worker is idle."""

    cases: Iterator[Case]

    def take(self, runner: Runner) -> Case | None:
        return next(self.cases, None)

    def prepare(self) -> None:
        pass

    def note(self, runner: Runner, ran: CaseResult) -> bool:
        return True


@dataclass(eq=False)
class _Job:
    case: Case
    runner: IsolatedRunner
    vast: bool  # only one such case runs at a time
    taken_at: float = field(default_factory=time.monotonic)
    collect: Callable[[], CaseResult] | None = None  # once it has started
    ran: CaseResult | None = None

    @property
    def is_running(self) -> bool:
        return self.collect is not None and self.ran is None

    @property
    def holds_its_runner(self) -> bool:
        """Return whether this job's worker must not take another case: the job is unfinished, or it failed.

        A failure is then examined in the process state that produced it.
        """
        return self.ran is None or bool(self.ran.with_outcome("fail"))


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_jobs(runner: Runner) -> int:
    """Choose the number of workers. On a GPU the host is the bottleneck, so several share the GPU."""
    if not isinstance(runner, IsolatedRunner):
        return 1
    if runner.device.type == "cpu":
        return min(2, cores())
    return max(1, min(_MOST_ON_A_GPU, cores() // 2, int(runner.free_bytes / (1.5 * WORKER_BYTES))))


def run_all(
    runner: Runner,
    cases: Iterator[Case] | Supply,
    only: Collection[str],
    jobs: int = 1,
    wanted: Callable[[], float] = lambda: math.inf,
) -> Generator[tuple[Runner, CaseResult], None, None]:
    """Run cases on up to `jobs` workers, and yield (runner, result) for each, without explaining failures.

    Results come in the order of the cases, except that a slow case may be overtaken. After a failure that
    runner is idle, so the caller may use it. `only` names the backends, and may lose members on the way.
    `wanted` says how many more results the caller needs at least; no more cases than that are under way. A
    runner without a worker process takes all cases itself.
    """
    supply = _Listed(cases) if isinstance(cases, Iterator) else cases
    if not isinstance(runner, IsolatedRunner):
        while wanted() > 0 and (case := supply.take(runner)):
            if supply.note(runner, ran := runner.run(case, list(only), explain=False)):
                yield runner, ran
        return
    with closing(_WorkerPool(runner, jobs, supply)) as pool:
        yield from pool.results(only, wanted)


class _WorkerPool:
    def __init__(self, first: IsolatedRunner, jobs: int, supply: Supply) -> None:
        self._runners, self._jobs, self._supply = [first], jobs, supply
        self._queue: deque[_Job] = deque()
        self._given, self._used_up = 0, False

    def results(
        self, only: Collection[str], wanted: Callable[[], float]
    ) -> Iterator[tuple[Runner, CaseResult]]:
        while (not self._used_up and wanted() > 0) or self._queue:
            self._collect()
            self._hand_out(list(only), min(wanted(), _MOST_AHEAD * self._jobs))
            if (job := self._next_done()) and job.ran:
                self._queue.remove(job)
                yield job.runner, job.ran
                self._given += 1
                if self._given == _CASES_ON_ONE_WORKER and not self._used_up and wanted() > 0:
                    self._runners += self._runners[0].others(self._jobs - 1)
            elif self._queue:
                self._supply.prepare()
                wait_for_any([job.runner for job in self._queue if job.is_running])

    def _collect(self) -> None:
        slowest = max(runner.slowest_call for runner in self._runners)
        for job in [job for job in self._queue if job.is_running]:
            job.runner.timeout = max(job.runner.timeout, _PATIENCE * slowest)
            if job.collect and job.runner.done():
                job.ran = job.collect()
                if not self._supply.note(job.runner, job.ran):
                    self._queue.remove(job)

    def _hand_out(self, only: list[str], most: float) -> None:
        """Give each idle worker a case, until `most` are queued."""
        taken = [job.runner for job in self._queue if job.holds_its_runner]
        for runner in self._runners:
            if runner not in taken and len(self._queue) < most and not self._used_up:
                case = self._supply.take(runner)
                self._used_up = case is None
                if case:
                    self._queue.append(_Job(case, runner, _is_vast(case)))
                    self._start(self._queue[-1], only)
        for job in self._queue:
            self._start(job, only)

    def _start(self, job: _Job, only: list[str]) -> None:
        if not job.collect and not (job.vast and any(each.vast and each.is_running for each in self._queue)):
            job.collect = job.runner.submit(job.case, only, explain=False)

    def _next_done(self) -> _Job | None:
        """Return the first job with a result, unless it should wait for an earlier one."""
        now = time.monotonic()
        return next((job for job in self._queue if job.ran or now - job.taken_at < _LONGEST_WAIT), None)

    def close(self) -> None:
        first, *others = self._runners
        for runner in others:
            runner.close()
        if any(job.runner is first and job.is_running for job in self._queue):
            first.close()  # or its answer would be taken for the next call's


def _is_vast(case: Case) -> bool:
    return has_vast_pool(case) or (not case.steps and memory_needed(case) > WORKER_BYTES / 2)
