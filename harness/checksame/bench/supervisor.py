"""Runs the benchmark in a worker process, and starts another after a kernel crashes or hangs.

All backends are timed in that one worker. This process never imports torch.
"""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial

from checksame.bench.results import Benchmark, Job, Message, Starting, Timing
from checksame.errors import ChecksameError
from checksame.running.worker import WorkerLost, run_in_worker
from checksame.running.worker_main import Link


def run_benchmark(job: Job, progress: Callable[[Starting], None] = lambda starting: None) -> Benchmark:
    """Time every backend on every shape. After Ctrl-C, return what has been measured."""
    benchmark: Benchmark | None = None
    while True:
        running: Starting | None = None
        timings = benchmark.timings if benchmark else []
        done = frozenset((timing.shape, timing.backend) for timing in timings)
        try:
            with closing(run_in_worker(partial(_measure, job, done), job.timeout)) as messages:
                for message in messages:
                    if isinstance(message, Benchmark):
                        benchmark = benchmark or message
                    elif isinstance(message, Starting):
                        progress(running := message)
                    elif benchmark:
                        benchmark.timings.append(message)
                        running = None
            assert benchmark
            return benchmark
        except KeyboardInterrupt:
            if not benchmark:
                raise
            benchmark.interrupted = True
            return benchmark
        except WorkerLost as lost:
            if not (benchmark and running):
                raise ChecksameError(f"outside any kernel of the benchmark, {lost}") from None
            benchmark.timings.append(Timing(running.shape, running.backend, "fail", str(lost)))
            _skip_rest_of_group(benchmark, running)


def _skip_rest_of_group(benchmark: Benchmark, lost: Starting) -> None:
    """Leave the backend out of the later shapes of that group, since each new process costs seconds."""
    place = [work.shape for work in benchmark.works].index(lost.shape)
    benchmark.timings += [
        Timing(work.shape, lost.backend, "unsupported", f"left out after its failure on {lost.shape}")
        for work in benchmark.works[place + 1 :]
        if work.group == benchmark.works[place].group
    ]


def _measure(job: Job, done: frozenset[tuple[str, str]], link: Link) -> Iterator[Message | WorkerLost]:
    """Measure, in the worker process, and tell its watchdog when each measurement starts and ends."""
    from checksame.bench.session import DeviceLost, measure_all

    try:
        for message in measure_all(job, done):
            if isinstance(message, Starting):
                link.note_call("the measurement", name=f"{message.backend} on {message.shape}")
            else:
                link.note_call(None)
            yield message
    except DeviceLost as error:
        yield WorkerLost(str(error))
