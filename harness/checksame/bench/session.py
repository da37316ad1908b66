"""Measures each backend on each shape, in this process."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from checksame.backends import Unavailable, Unsupported
from checksame.backends.kernel import Backend
from checksame.backends.loading import summarise
from checksame.backends.protocol import Contract
from checksame.backends.registry import Roster, choose_device, load_all, registered, resolve
from checksame.bench.grid import GRID, case_of, shapes_named, work_of
from checksame.bench.results import Benchmark, Decode, Job, Message, Starting, Timing
from checksame.bench.sample import Sample
from checksame.bench.stopwatch import Stopwatch
from checksame.errors import ChecksameError
from checksame.models.suites import chosen, timed_cases
from checksame.problem import Batch, Case, Tokens
from checksame.problem.named import select
from checksame.problem.size import reduced, require_room

# These serve as checks on other kernels and are not built for speed, so they are timed only when named.
_SLOW = ("torch", "triton", "flash-attn-unpaged")
_ALSO = ("flash-attn-4",)  # compiles too slowly to be a default of `check`

# Makes a new instance of the named backend. Each shape needs one, as a capture fixes a wrapper's settings.
Renew = Callable[[str], Backend]


class DeviceLost(Exception):
    """A kernel has left the GPU unusable for this process."""


class _Wrong(Exception):
    pass


class _TimedBatch(Batch):
    """Holds its cache views and an int32 page list ready, as a server does: making them is not timed."""

    def __init__(self, case: Case, tokens: Tokens) -> None:
        super().__init__(case, tokens=tokens)
        self.host = replace(self.host, kv_indices=self.host.kv_indices.astype("int32"))

    k_cache = cached_property(vars(Batch)["k_cache"].fget)
    v_cache = cached_property(vars(Batch)["v_cache"].fget)
    kv_cache = cached_property(vars(Batch)["kv_cache"].fget)
    ckv = cached_property(vars(Batch)["ckv"].fget)
    k_pe = cached_property(vars(Batch)["k_pe"].fget)


def measure_all(job: Job, done: Collection[tuple[str, str]] = ()) -> Iterator[Message]:
    """Time each backend on each shape, but for the (shape, backend) pairs in `done`."""
    device = choose_device(job.device)
    cases = _model_cases(job, device) if job.layers else _cases(job.shapes, device)
    if device.type == "cpu" and job.device is None:
        raise ChecksameError("there is no GPU to time; --device cpu times by the wall clock")
    for case in cases:
        require_room(case, device)
    (roster, renew), stopwatch = _backends(job, device), Stopwatch(device, job.repeats)
    versions, works = {b.name: b.version for b in roster.backends}, [work_of(case) for case in cases]
    yield Benchmark(stopwatch.machine(), versions, works, unavailable=roster.unavailable)
    for case in cases:
        left = [backend for backend in roster.backends if (case.name, backend.name) not in done]
        yield from _measure_shape(case, left, renew, stopwatch)


def _model_cases(job: Job, device: torch.device) -> list[Case]:
    cases = chosen([case for layer in job.layers for case in timed_cases(layer)], list(map(str, job.shapes)))
    return [replace(reduced(c), name=f"{c.name} (reduced)") for c in cases] if device.type == "cpu" else cases


def _cases(words: Sequence[str | Decode], device: torch.device) -> list[Case]:
    cases: list[Case] = [] if words else list(GRID)
    for word in words:
        if isinstance(word, Decode):
            cases.append(case_of(word))
            continue
        cases += shapes_named(word) or [
            replace(found.case, name=found.case.name or found.source)
            for found in select([word], device, full=True)
        ]
    named: dict[str, Case] = {}
    for case in dict.fromkeys(cases):
        name = case.name
        if device.type == "cpu" and case in GRID:
            case, name = reduced(case), f"{name} (reduced)"
        while name in named:
            name += "'"
        named[name] = replace(case, name=name)
    return list(named.values())


def _backends(job: Job, device: torch.device) -> tuple[Roster, Renew]:
    table = registered()

    def renew(name: str) -> Backend:
        roster = load_all({name: table[name]}, device) if name in table else resolve([name], device)
        if not roster.backends:
            raise ChecksameError(f"does not start a second time: {roster.unavailable[name]}")
        return roster.backends[0]

    if job.backends:
        return resolve(job.backends, device), renew
    usual = [name for name, entry in table.items() if entry.default or name in _ALSO]
    names = job.defaults or [name for name in usual if not name.startswith(_SLOW)]
    return load_all({name: table[name] for name in names}, device), renew


def _measure_shape(
    case: Case, backends: Sequence[Backend], renew: Renew, stopwatch: Stopwatch
) -> Iterator[Message]:
    tokens = None
    for backend in backends:
        served = _as_served(case, backend.contract)
        if reason := backend.contract.refusal(served):
            yield Timing(case.name, backend.name, "unsupported", reason)
            continue
        if tokens is None:
            tokens = Tokens.generate(case, stopwatch.device)
            shared = Sample(case, tokens)
        own = backend.contract.applied_to(served)
        sample = shared if own is case else Sample(own, tokens)
        batch = _TimedBatch(own, tokens=tokens)  # its own, in case an earlier kernel wrote to its inputs
        yield Starting(case.name, backend.name)
        try:
            yield _measure(renew(backend.name), batch, sample, stopwatch)
        except Unsupported as reason:
            yield Timing(case.name, backend.name, "unsupported", str(reason))
        except Unavailable as reason:
            yield Timing(case.name, backend.name, "unavailable", str(reason))
        except Exception as error:
            message = str(error) if isinstance(error, _Wrong) else summarise(error)
            try:
                stopwatch.wait()
            except RuntimeError:
                raise DeviceLost(message) from error
            yield Timing(case.name, backend.name, "fail", message)


def _as_served(case: Case, contract: Contract) -> Case:
    """Give a kernel without fp8 queries the same values in 16 bits. It still reads the fp8 cache."""
    widens = case.fp8_query and case.q_scale == 1 and not contract.fp8_query
    return case.edit(fp8_query=False) if widens else case


@torch.no_grad()
def _measure(backend: Backend, batch: Batch, sample: Sample, stopwatch: Stopwatch) -> Timing:
    def judge(what: str, out: Tensor) -> float:
        share = sample.error_share(out, backend.contract.precision_for(batch.case))
        if share == math.inf:
            raise _Wrong(f"{what} holds NaN or infinity, or is partly unwritten")
        if not share <= 1:
            hint = "; if it has 16-bit scores, declare so" if sample.error_share(out, "low") <= 1 else ""
            raise _Wrong(f"{what} is off by {share:.3g} times the error bound{hint}")
        return share

    backend.plan(batch)  # may compile
    # Timed before the capture: afterwards the kernel is fixed, which makes planning cheaper.
    plan_us = stopwatch.host_time(lambda: backend.plan(batch)) if backend.has("plan") else None
    judge("the output", backend.run(batch).out)
    run = _Run(backend, batch)
    host_us = stopwatch.launch_time(run) if stopwatch.on_gpu else None
    replay = stopwatch.captured(run)
    if replay:  # a graph that captured nothing must not pass on what the last call left
        run.out.copy_(torch.full((), math.nan, device=batch.device))
    run_us = stopwatch.device_time(replay or run)
    share = judge("the output of the timed calls", run.out)
    return Timing(batch.case.name, backend.name, "pass", "", share, run_us, plan_us, bool(replay), host_us)


class _Run:
    """Launches the kernel, without the harness's checks. The latest call, or its graph, writes to `out`."""

    def __init__(self, backend: Backend, batch: Batch) -> None:
        self.out = self._buffer = torch.empty(batch.out_shape, dtype=batch.out_dtype, device=batch.device)
        self._backend, self._batch = backend, batch

    def __call__(self) -> None:
        # Kept whole, since a graph goes on writing to the LSE too.
        self._result = result = self._backend.launch(self._batch, self._buffer)
        out = result[0] if isinstance(result, tuple | list) else result
        self.out = self._buffer if out is None else out
