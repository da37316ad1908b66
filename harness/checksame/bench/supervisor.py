"""Runs the benchmark in a child process, and starts another where a kernel crashes or hangs.

All backends are timed in that one child. This side never imports torch.
"""

import multiprocessing
import signal
import traceback
from collections.abc import Callable, Generator
from contextlib import closing
from multiprocessing.connection import Connection

from checksame.bench.results import Benchmark, Job, Message, Starting, Timing
from checksame.errors import ChecksameError


class _Lost(Exception):
    """The child ended, or fell silent, before its work was done."""


def run_benchmark(job: Job, progress: Callable[[Starting], None] = lambda starting: None) -> Benchmark:
    """If it is interrupted, gives what has been measured."""
    benchmark: Benchmark | None = None
    while True:
        running: Starting | None = None
        timings = benchmark.timings if benchmark else []
        done = frozenset((timing.shape, timing.backend) for timing in timings)
        try:
            with closing(_messages(job, done)) as messages:
                for message in messages:
                    if isinstance(message, Benchmark):
                        benchmark = benchmark or message
                    elif isinstance(message, Starting):
                        progress(running := message)
                    elif benchmark and isinstance(message, Timing):
                        benchmark.timings.append(message)
                        running = None
            assert benchmark
            return benchmark
        except KeyboardInterrupt:
            if not benchmark:
                raise
            benchmark.interrupted = True
            return benchmark
        except _Lost as lost:
            if not (benchmark and running):
                raise ChecksameError(f"the benchmark's process {lost}, outside any kernel") from None
            benchmark.timings.append(Timing(running.shape, running.backend, "fail", str(lost)))
            _excuse(benchmark, running)


def _excuse(benchmark: Benchmark, lost: Starting) -> None:
    """A new process takes seconds, so the backend sits out the later shapes of that group."""
    place = [work.shape for work in benchmark.works].index(lost.shape)
    benchmark.timings += [
        Timing(work.shape, lost.backend, "unsupported", f"left out after its failure on {lost.shape}")
        for work in benchmark.works[place + 1 :]
        if work.group == benchmark.works[place].group
    ]


def _messages(job: Job, done: frozenset[tuple[str, str]]) -> Generator[Message, None, None]:
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_serve, args=(job, done, sender))
    child.start()
    sender.close()
    try:
        message = None
        while receiver.poll(job.timeout if isinstance(message, Starting) else None):
            if (message := receiver.recv()) is None:
                return
            if isinstance(message, Exception):
                raise message
            yield message
        raise _Lost(f"gave no result within {job.timeout:g} s")
    except EOFError:
        child.join(5)
        raise _Lost(f"crashed with exit status {child.exitcode}") from None
    finally:
        child.kill()
        child.join()
        receiver.close()


def _serve(job: Job, done: frozenset[tuple[str, str]], sender: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent reports, and ends this process
    from checksame.bench.session import DeviceLost, measure_all

    try:
        for message in measure_all(job, done):
            sender.send(message)
        sender.send(None)
    except DeviceLost as error:
        sender.send(_Lost(str(error)))
    except ChecksameError as error:
        sender.send(ChecksameError(str(error)))
    except Exception:
        sender.send(RuntimeError(traceback.format_exc()))
