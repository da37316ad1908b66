"""A runner whose backends live in a worker process. A crash or a hang is a finding, and costs a restart."""

import gc
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from checksame.backends import Contract
from checksame.backends.failures import fair_memory
from checksame.backends.kernel import Backend
from checksame.checks.results import CaseResult, Finding, Result
from checksame.errors import ChecksameError
from checksame.problem import Case
from checksame.running.known import KnownFault
from checksame.running.runner import Runner, Setup, Witness
from checksame.running.triage import match_known
from checksame.running.worker import Worker, WorkerLost
from checksame.running.worker_main import Link, picklable

_T = TypeVar("_T")
_LEAST_LOAD_SECONDS = 120.0  # for starting the GPU and the backends, imports and compiling aside


class IsolatedRunner(Runner):
    """A Runner whose backends live in a worker process.

    `backends` must be names, or objects that pickle. `timeout` is for one call, compiling aside.
    """

    def __init__(
        self,
        backends: Sequence[Any] = (),
        device: str | None = None,
        *,
        strict: bool = False,
        known: Sequence[KnownFault] | None = None,
        also: Sequence[str] = (),
        timeout: float = 20.0,
        against: Any = None,
    ) -> None:
        self._worker: Worker | None = None
        self._spare: Worker | None = None
        self._options: dict[str, Any] = {}
        self._load_timeout = timeout
        super().__init__(backends, device, strict=strict, known=known, also=also, against=against)
        self.timeout = timeout

    def _start(self, backends: Sequence[Any], wanted: str | None, also: Sequence[str], against: Any) -> Setup:
        self._options = {"backends": backends, "device": wanted, "also": also, "against": against}
        self._options |= {"strict": self.strict, "known": self.known}
        self._worker = self._new_worker()
        return self._loaded(self._worker)

    def _new_worker(self) -> Worker:
        return Worker(partial(_serve, self._options))

    def _loaded(self, worker: Worker) -> Setup:
        try:
            setup: Setup = worker.receive(max(self._load_timeout, _LEAST_LOAD_SECONDS))
        except BaseException as error:
            self.close()
            if isinstance(error, WorkerLost):
                raise ChecksameError(f"while loading the backends, {error}") from None
            raise
        return setup

    def _living(self) -> Worker:
        """Return the worker, replacing a lost one.

        One crash makes another likely, so from then on a spare worker loads its backends in the background.
        """
        if self._worker is None:
            self._worker, self._spare = self._spare or self._new_worker(), None
            self._loaded(self._worker)
            self._spare = self._new_worker()
        return self._worker

    def _drop_worker(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = None

    def close(self) -> None:
        self._drop_worker()
        if self._spare:
            self._spare.close()
        self._spare = None

    def another(self) -> "IsolatedRunner":
        """Return a runner with the same backends, in a worker of its own."""
        return IsolatedRunner(**self._options, timeout=self.timeout)

    def standby(self) -> "IsolatedRunner":
        """Return a runner with the same backends, without waiting: its own worker loads them meanwhile."""
        other = copy(self)
        other._worker, other._spare = None, self._new_worker()
        return other

    def restart(self) -> None:
        """End the worker, so that the next case runs in a process that has run no other."""
        self._drop_worker()

    def others(self, count: int) -> list["IsolatedRunner"]:
        """Start `count` more runners with the same backends at once, each in a worker of its own.

        Fewer are returned if a backend cannot be loaded twice, as when it holds a port or a lock.
        """
        runners, loaded = [copy(self) for _ in range(count)], []
        workers = [self._new_worker() for _ in runners]
        for runner, worker in zip(runners, workers, strict=True):
            runner._worker, runner._spare = worker, None
            with suppress(ChecksameError):
                runner._loaded(worker)
                loaded.append(runner)
        return loaded

    def backend(self, name: str) -> Backend:
        raise ChecksameError(f"{name} lives in a worker process: reach it through runner.call")

    def _ask(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._living().send((function, arguments))

    def _answer(self) -> tuple[Any, int]:
        """Wait for the worker's answer.

        Return it with the number, from 1, of the backend that left the GPU unusable, or 0.
        """
        worker = self._living()
        try:
            value, lost_the_gpu = worker.receive(self.timeout)
        except BaseException:  # after Ctrl-C too: its answer would be taken for the next one
            self._drop_worker()
            raise
        self.slowest_call = max(self.slowest_call, worker.watchdog.slowest_call)
        culprit = worker.last_backend if lost_the_gpu else 0
        if lost_the_gpu:
            self._drop_worker()
        if isinstance(value, Exception):
            last_line = str(value).strip().rpartition("Error: ")[2].partition("\n")[0]
            raise (
                WorkerLost(f"the GPU was left unusable: {last_line}", "crash", culprit) if culprit else value
            )
        return value, culprit

    def call(self, function: Callable[..., _T], *arguments: Any) -> _T:
        self._ask(function, *arguments)
        try:
            value: _T = self._answer()[0]
        except WorkerLost as lost:
            raise ChecksameError(f"the worker was lost: {lost}") from None
        return value

    def admit(self, case: Case) -> None:
        self.call(Runner.admit, case)

    def run(
        self,
        case: Case,
        only: Collection[str] | None = None,
        differences: bool = False,
        *,
        explain: bool = True,
        witness: Witness | None = None,
    ) -> CaseResult:
        return self.submit(case, only, differences=differences, explain=explain, witness=witness)()

    def submit(self, case: Case, only: Collection[str] | None, **options: Any) -> Callable[[], CaseResult]:
        """Start a `run`, and return a function that waits for its result. Call that before any other use."""
        names = self._names(only)
        ask = partial(self._ask, partial(Runner._run_on, **options), case)
        ask(names)
        return partial(self._collect, case, names, ask, bool(options.get("witness")))

    def done(self) -> bool:
        """Whether the worker has answered what was submitted, or is lost."""
        return self._living().ready(self.timeout)

    def _collect(
        self, case: Case, names: list[str], ask: Callable[[list[str]], None], witnessed: bool
    ) -> CaseResult:
        """Wait for a case's result. If a backend kills the worker, rerun the case without that backend."""
        losses: dict[str, Result] = {}
        ran, left = CaseResult(case, {}, {}), names
        while True:
            try:
                answer, culprit = self._answer()
            except WorkerLost as lost:
                name = self.backends[lost.backend - 1].name if lost.backend else ""
                if name not in left:
                    raise ChecksameError(f"before any kernel ran on this case, {lost}") from None
                losses[name] = self._result_of(lost, name, case)
            else:
                if not culprit:
                    ran = answer
                    break
                name = self.backends[culprit - 1].name
                losses[name] = answer.results[name]
            left = [name for name in names if name not in losses]
            if not (left or witnessed):
                break
            ask(left)
        results = ran.results | {name: self._match_loss(result) for name, result in losses.items()}
        return replace(ran, results={name: results[name] for name in names})

    def _result_of(self, lost: WorkerLost, name: str, case: Case) -> Result:
        """Turn a worker's crash or hang into a failed result.

        If the system killed the worker because the case is too large for memory, the result is "unsupported".
        """
        if lost.how == "killed" and self.device.type == "cpu" and fair_memory(case) > self.free_bytes:
            return Result(name, "unsupported", "its process was killed, for want of memory", why="too_large")
        check = "hang" if lost.how == "hang" else "crash"
        return Result(name, "fail", finding=Finding(name, check, str(lost), case, cause=check))

    def _match_loss(self, result: Result) -> Result:
        """Match a crash or a hang against the known faults. The parent must, since the worker is dead."""
        version = next(info.version for info in self.backends if info.name == result.backend)
        return match_known(result, version, self.known, partial(self._retry, result.backend, True))

    def _retry(self, name: str, explaining: bool, case: Case) -> Result:
        self._ask(Runner._retry, name, explaining, case)
        try:
            result: Result = self._answer()[0]
        except WorkerLost as lost:
            return self._result_of(lost, name, case)
        return result


def wait_for_any(runners: Iterable[IsolatedRunner]) -> None:
    """Wait until one of the runners has an answer, or until it is time to poll again."""
    Worker.wait_for_any(runner._living() for runner in runners)


def _serve(options: dict[str, Any], link: Link) -> Iterator[Any]:
    """Runs in the worker. Yields the Setup, then (value, whether the GPU is lost) for each request."""
    link.note_call("loading", backend=0)
    runner = Runner(**options)
    link.note_call(None, backend=0)
    for number, info in enumerate(runner.backends, start=1):
        runner.backend(info.name).on_call = partial(link.note_call, backend=number, name=info.name)
    backends = [replace(info, contract=_picklable_contract(info.contract)) for info in runner.backends]
    gc.freeze()  # or each full collection walks all of torch, for a tenth of a second
    yield replace(runner.setup, backends=backends)
    while True:
        function, arguments = link.receive()
        try:
            answer = function(runner, *arguments)
        except Exception as error:
            answer = picklable(error)
            runner.gpu_is_lost("a kernel")
        yield answer, bool(runner.broken)


def _picklable_contract(contract: Contract) -> Contract:
    """Drop `declines`, which is the backend's own code and stays in the worker."""
    lists = {name: getattr(contract, name) for name in ("head_dims", "page_sizes", "groups", "same_bits")}
    plain: dict[str, Any] = {name: tuple(items) for name, items in lists.items() if items is not None}
    return replace(
        contract,
        declines=None,
        precision="fp32" if callable(contract.precision) else contract.precision,
        **plain,
    )
