"""Runs cases on backends. Cases go in and plain results come out; no tensor crosses this boundary."""

import math
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from typing import Any, Self, TypeVar

import torch

from checksame.backends.failures import leaked_bytes
from checksame.backends.kernel import Backend, Output
from checksame.backends.registry import Roster, choose_device, names_of, resolve
from checksame.checks.results import BackendInfo, CaseResult, Result
from checksame.checks.table import checks_of
from checksame.checks.trial import Problem
from checksame.errors import ChecksameError
from checksame.problem import Case
from checksame.problem.memory import has_vast_pool, is_out_of_memory
from checksame.problem.size import memory_free, memory_needed, require_room
from checksame.running.against import Run, compare_bits
from checksame.running.attempt import attempt
from checksame.running.exit_guard import exit_guard
from checksame.running.known import KnownFault, load_faults
from checksame.running.signatures import signatures_of
from checksame.running.triage import explained, match_known

_T = TypeVar("_T")
# Sees a case's tensors where they live, and gives something plain.
Witness = Callable[[Problem, dict[str, Output]], Any]
_OPTIONAL_STEPS = ("plan", "append", "capture", "step_metadata", "step_rope", "merge_parts")
_NO_MEMORY = "ran out of memory"
_MOST_CACHED_BYTES = 4 << 30  # that the GPU's allocator may keep between cases


@dataclass(frozen=True)
class Setup:
    device: torch.device
    device_name: str
    free_bytes: int
    backends: list[BackendInfo]
    unavailable: dict[str, str]  # name: reason
    against: str = ""  # the backend whose bits the others must give


class Runner:
    """Runs cases on backends in this process. IsolatedRunner does so in a worker process.

    `backends` are names, `file.py:function` and the like, or functions and classes. Without any, the default
    ones run, and those in `also`. `against` is one more backend, whose bits all others must give.
    """

    def __init__(
        self,
        backends: Sequence[Any] = (),
        device: str | None = None,
        *,
        strict: bool = False,
        known: Sequence[KnownFault] | None = None,
        also: Sequence[str] = (),
        against: Any = None,
    ) -> None:
        self.strict = strict
        self.known = load_faults() if known is None else known
        self.setup = setup = self._start(backends, device, also, against)
        self.against = setup.against
        self.device, self.device_name, self.free_bytes = setup.device, setup.device_name, setup.free_bytes
        self.backends, self.unavailable = setup.backends, setup.unavailable
        self.required = _required(backends, [info.name for info in setup.backends])
        self.broken = ""  # why no more cases can run: after an illegal access, CUDA refuses the whole process
        self.timeout = math.inf  # for one call of a kernel; only a worker process can keep it
        self.slowest_call = 0.0  # of those that returned, compiling aside; likewise

    def _start(self, backends: Sequence[Any], wanted: str | None, also: Sequence[str], against: Any) -> Setup:
        device = choose_device(wanted)
        with exit_guard():
            roster = (
                resolve(backends, device, also)
                if against is None
                else _with_baseline(backends, against, device)
            )
        self._backends = {backend.name: backend for backend in roster.backends}
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
        infos, baseline = (
            list(map(_info, roster.backends)),
            "" if against is None else roster.backends[0].name,
        )
        return Setup(device, name, memory_free(device), infos, roster.unavailable, baseline)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends any worker process."""

    def backend(self, name: str) -> Backend:
        return self._backends[name]

    def call(self, function: Callable[..., _T], *arguments: Any) -> _T:
        """Call `function(runner, *arguments)` in the process where the backends live."""
        return function(self, *arguments)

    def admit(self, case: Case) -> None:
        """Raises ChecksameError if the case cannot be run here."""
        for each in (*case.after, case):
            checks_of(each)
        require_room(case, self.device)

    def run(
        self,
        case: Case,
        only: Collection[str] | None = None,
        differences: bool = False,
        *,
        explain: bool = True,
        witness: Witness | None = None,
    ) -> CaseResult:
        """Run a case on all backends, or on those in `only` and the one that they are compared against."""
        return self._run_on(case, self._names(only), differences, explain=explain, witness=witness)

    def _names(self, only: Collection[str] | None) -> list[str]:
        return [info.name for info in self.backends if only is None or info.name in (*only, self.against)]

    def _run_on(
        self,
        case: Case,
        names: list[str],
        differences: bool = False,
        *,
        explain: bool = True,
        witness: Witness | None = None,
    ) -> CaseResult:
        results: dict[str, Result] = {}
        chosen = [self._backends[name] for name in names]
        start, called = time.monotonic(), sum(backend.call_seconds for backend in chosen)
        try:
            with exit_guard():
                ran = self._run(case, chosen, results, differences, explain, witness)
        except Exception as error:  # others may be using the GPU too
            if witness or not is_out_of_memory(error):
                raise
            if held := leaked_bytes(case, self.device):
                raise ChecksameError(
                    f"the GPU's memory ran out while this process held {held / 2**30:.1f} GiB, far more "
                    "than the case needs: a backend may be leaking memory; run them one at a time"
                ) from error
            short = {b.name: Result(b.name, "unsupported", _NO_MEMORY, why="too_large") for b in chosen}
            ran = CaseResult(case, short | results, {})
        if self.device.type == "cuda" and not self.broken and _cached_bytes(self.device) > _MOST_CACHED_BYTES:
            torch.cuda.empty_cache()
        called = sum(backend.call_seconds for backend in chosen) - called
        return replace(ran, seconds=time.monotonic() - start, call_seconds=called)

    def _run(
        self,
        case: Case,
        chosen: list[Backend],
        results: dict[str, Result],
        differences: bool,
        explaining: bool,
        witness: Witness | None,
    ) -> CaseResult:
        problem = Problem(case, self.device) if witness else None
        outputs: dict[str, Output] = {}
        baseline: Run | None = None  # the backend `against` comes first
        for backend in chosen:
            if self.broken:
                results[backend.name] = Result(backend.name, "unavailable", self.broken)
            elif refusal := backend.contract.refusal(case):
                results[backend.name] = Result(backend.name, "unsupported", refusal)
            elif has_vast_pool(case) and memory_needed(case) > memory_free(self.device):
                results[backend.name] = Result(backend.name, "unsupported", _NO_MEMORY, why="too_large")
            else:
                problem = problem or Problem(case, self.device)
                own = _as_computed_by(backend, problem)
                result, output = self._attempt(own, backend, explaining)
                if output and own is problem and (differences or witness):
                    outputs[backend.name] = output
                run = Run(backend, own, output) if output and self.against else None
                del output
                if not self.broken:
                    retry = partial(self._retry, backend.name, explaining)
                    result = match_known(result, backend.version, self.known, retry)
                if backend.name == self.against:
                    baseline = run
                elif run and not self.broken and result.outcome in ("pass", "known"):
                    compare_bits(result, run, baseline, self._why_no_baseline(results), explaining)
                results[backend.name] = result
        if self.broken or not problem:
            return CaseResult(case, results, {})
        pairs = _differences(problem, outputs) if differences else {}
        return CaseResult(case, results, pairs, witness(problem, outputs) if witness else None)

    def _why_no_baseline(self, results: dict[str, Result]) -> str:
        reason = results[self.against].reason if self.against in results else ""
        return f"{self.against.rpartition('/')[2]}: {reason or 'it gave no result'}"

    def _attempt(self, problem: Problem, backend: Backend, explaining: bool) -> tuple[Result, Output | None]:
        """Run the case's checks. Explain a failure on request, or if a known fault asks for its cause."""
        for earlier in problem.case.after:
            if not backend.contract.refusal(earlier):
                attempt(_as_computed_by(backend, Problem(earlier, self.device)), backend, self.strict)
        result, trial = attempt(problem, backend, self.strict)
        if (finding := result.finding) and not self.gpu_is_lost(backend.name):
            listed = [fault for fault in self.known if fault.covers(finding, backend.version)]
            if wanted := {fault.signature for fault in listed if fault.signature}:
                finding = replace(finding, signatures=signatures_of(finding, backend, wanted))
            if explaining or any(fault.causes for fault in listed):
                finding = explained(finding, backend, trial)
            result.finding = finding
            self.gpu_is_lost(backend.name)
        return result, trial.output if trial else None

    def _retry(self, name: str, explaining: bool, case: Case) -> Result:
        """Run a case on one backend, without looking for known faults."""
        backend = self._backends[name]
        if refusal := self.broken or backend.contract.refusal(case):
            return Result(backend.name, "unsupported", refusal)
        return self._attempt(_as_computed_by(backend, Problem(case, self.device)), backend, explaining)[0]

    def gpu_is_lost(self, suspect: str) -> bool:
        """Return whether CUDA now refuses this process; if so, `broken` blames `suspect`."""
        if self.device.type == "cuda":
            try:
                torch.ones(1, device=self.device).item()
            except RuntimeError as error:
                if is_out_of_memory(error):
                    return False
                self.broken = f"{suspect} left the GPU unusable for this process"
        return bool(self.broken)


def _with_baseline(specs: Sequence[Any], against: Any, device: torch.device) -> Roster:
    """Load the backend `against`, and after it those that must give its bits."""
    if isinstance(against, str) and len(names := names_of(against)) > 1:
        raise ChecksameError(f"--against takes one backend, but {against} stands for {', '.join(names)}")
    roster = resolve([against, *specs], device)
    if len(roster.backends) < 2:
        raise ChecksameError("--against needs another backend to compare with it; name one with --backend")
    return roster


def _required(specs: Sequence[Any], loaded: list[str]) -> list[list[str]]:
    """Group the backends that were asked for by name. A family such as "flashinfer" is one group."""
    families = [names_of(spec) for spec in specs if isinstance(spec, str)]
    groups = [[name for name in family if name in loaded] for family in families]
    return groups + [[name] for name in loaded if specs and not any(name in group for group in groups)]


def _as_computed_by(backend: Backend, problem: Problem) -> Problem:
    """Return the problem with the backend's own mods or cache format applied, and its inputs generated.

    They are generated here, so that an error in doing so is not blamed on the kernel.
    """
    if not backend.contract.own_features:
        _ = problem.tokens
        return problem
    case = backend.contract.applied_to(problem.case)
    own = Problem(case, problem.device, None if case.attention.cache.from_backend else problem.tokens)
    own.truth(backend.contract.precision_for(case))
    return own


def _cached_bytes(device: torch.device) -> int:
    """Return the GPU memory that torch has cached but no tensor holds."""
    if not (stats := torch.cuda.memory_stats_as_nested_dict(device)):
        return 0
    return int(stats["reserved_bytes"]["all"]["current"] - stats["allocated_bytes"]["all"]["current"])


def _info(backend: Backend) -> BackendInfo:
    abilities = [step for step in _OPTIONAL_STEPS if backend.has(step)]
    abilities += [keyword for keyword in ("out", "workspace") if backend.accepts(keyword)]
    return BackendInfo(backend.name, backend.version, backend.contract, frozenset(abilities))


def _differences(problem: Problem, outputs: dict[str, Output]) -> dict[tuple[str, str], float]:
    """Measure how far each pair of backends differs, over the rows that see a key."""
    if len(outputs) < 2:
        return {}
    empty = torch.from_numpy(problem.truth("fp32").empty_rows).to(problem.device)
    pairs = list(combinations(outputs, 2))
    largest = [
        (outputs[a].out.float() - outputs[b].out.float()).abs_().index_fill_(0, empty, 0).max()
        for a, b in pairs
    ]
    return dict(zip(pairs, torch.stack(largest).nan_to_num(math.inf, math.inf).tolist(), strict=True))
