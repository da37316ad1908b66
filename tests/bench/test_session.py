import checksame_kernels as ck
from checksame.bench import supervisor
from checksame.bench.results import Benchmark, Job, Machine, Starting, Timing, Work
from checksame.bench.session import measure_all
from checksame.bench.stopwatch import Stopwatch
from checksame.bench.study import SMALL


def test_our_kernels_are_captured_for_one_shape_after_another(monkeypatch):
    def captured(self, call):
        with ck.EmulatedGraph() as graph:
            call()
        return graph.replay

    monkeypatch.setattr(Stopwatch, "captured", captured)
    monkeypatch.setattr(Stopwatch, "machine", lambda self: None)
    job = Job(SMALL.shapes()[:2], device="cpu", repeats=1, defaults=("checksame", "flashmla"))
    benchmark, *messages = measure_all(job)
    assert [(t.status, t.message, t.graphed) for t in messages[1::2]] == 2 * [("pass", "", True)]
    assert list(benchmark.unavailable) == ["flashmla"]


def test_a_crash_skips_its_group_and_an_interruption_keeps_the_times(monkeypatch):
    works = [Work(shape, shape[0], 1, 1) for shape in ("a1", "a2", "b1", "b2")]

    def messages(measure, timeout):
        _, done = measure.args
        yield Benchmark(Machine("CPU", 1, 1, 1), {"mine": ""}, works)
        for shape in (work.shape for work in works if (work.shape, "mine") not in done):
            yield Starting(shape, "mine")
            if shape != "b1":
                raise KeyboardInterrupt if shape == "b2" else supervisor.WorkerLost("crashed")
            yield Timing(shape, "mine", "pass", run_us=1.0)

    monkeypatch.setattr(supervisor, "run_in_worker", messages)
    benchmark = supervisor.run_benchmark(Job())
    assert [timing.status for timing in benchmark.timings] == ["fail", "unsupported", "pass"]
    assert benchmark.interrupted
    del benchmark.timings[0]
    assert benchmark.verdict == "error"
