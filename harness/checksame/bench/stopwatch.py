"""Times device work, and measures the device's own limits in the same way. Times are in microseconds."""

import gc
import time
import warnings
from collections.abc import Callable
from statistics import median

import torch

from checksame.bench.results import Machine

FLUSH_BYTES = 256 << 20
SLOW_SECONDS = 0.25  # a call that would take longer than this to repeat in full is repeated less
FEWEST_REPEATS = 3
LONGEST_REST = 0.1  # seconds
HEAD_START = 16  # flushes, which keep the device busy while the host queues the timed calls

Call = Callable[[], object]


class Stopwatch:
    """Times calls: on a GPU with CUDA events, after flushing L2; on a CPU by the wall clock."""

    def __init__(self, device: torch.device, repeats: int) -> None:
        self.device, self.repeats = device, repeats
        self.on_gpu = device.type == "cuda"
        self._flush = torch.zeros(FLUSH_BYTES // 4 if self.on_gpu else 0, device=device)

    def wait(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize(self.device)

    def captured(self, call: Call) -> Call | None:
        """Capture the call in a CUDA graph and return its replay, or None if it cannot be captured."""
        if not self.on_gpu or _synchronises(call):
            return None
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(self.device)
        self.wait()
        # Not torch.cuda.graph, which collects garbage and empties the allocator's cache each time.
        collecting = gc.isenabled()
        gc.disable()  # a destructor that calls CUDA would spoil the capture
        try:
            with torch.cuda.stream(stream):
                graph.capture_begin()
                try:
                    call()
                finally:
                    graph.capture_end()
        except RuntimeError:
            return None
        finally:
            if collecting:
                gc.enable()
        return graph.replay

    def device_time(self, call: Call) -> float:
        if not self.on_gpu:
            return self.host_time(call)
        repeats = self._repeats_for(call)
        # After tens of milliseconds at full power a GPU lowers its clock, and the next kernel would pay.
        time.sleep(min(2 * repeats * self._seconds(call), LONGEST_REST))
        marks = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
        for start, end in marks:  # an event is created by its first use
            start.record()
            end.record()
        for _ in range(HEAD_START):
            self._flush.sum()
        for start, end in marks:
            self._flush.sum()  # a read, which leaves no dirty lines for the timed kernel to write back
            start.record()
            call()
            end.record()
        self.wait()
        return median(start.elapsed_time(end) for start, end in marks) * 1e3

    def host_time(self, call: Call) -> float:
        """Return the wall time from the call until the device has finished what it queued."""
        return median(self._seconds(call) for _ in range(self._repeats_for(call))) * 1e6

    def launch_time(self, call: Call) -> float:
        """Return how long the call keeps the host busy. The device is not waited for, as in a server."""
        seconds = []
        for _ in range(self._repeats_for(call)):  # too few to fill the device's queue, which would block
            start = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - start)
        self.wait()
        return median(seconds) * 1e6

    def machine(self) -> Machine:
        """Measure memory bandwidth with a large sum, FLOP/s with a GEMM, and latency with a tiny graph."""
        elements, side, dtype = (
            (1 << 28, 8192, torch.bfloat16) if self.on_gpu else (1 << 22, 256, torch.float32)
        )
        data = torch.ones(elements, device=self.device)
        left, right, product = torch.randn(3, side, side, device=self.device, dtype=dtype)
        launch = self._graph_time(data[:1].zero_)
        read = self._graph_time(data.sum) - launch
        multiply = self._graph_time(lambda: torch.mm(left, right.T, out=product)) - launch
        name = torch.cuda.get_device_name(self.device) if self.on_gpu else "CPU"
        return Machine(name, data.nbytes / read / 1e3, 2 * side**3 / multiply / 1e6, launch)

    def _graph_time(self, call: Call) -> float:
        call()
        return self.device_time(self.captured(call) or call)

    def _seconds(self, call: Call) -> float:
        self.wait()
        start = time.perf_counter()
        call()
        self.wait()
        return time.perf_counter() - start

    def _repeats_for(self, call: Call) -> int:
        """Return how often to repeat the call, from one trial that is also the warm-up."""
        return min(self.repeats, max(FEWEST_REPEATS, int(SLOW_SECONDS / self._seconds(call))))


def _synchronises(call: Call) -> bool:
    """Return whether the call waits for the device, which rules out a capture.

    It is tried outside a capture, since one that fails can leave torch's random generator unusable.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch calls the mode a prototype
        previous = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            call()
        except RuntimeError:
            return True
        finally:
            torch.cuda.set_sync_debug_mode(previous)
    return False
