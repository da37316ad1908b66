import pytest

from checksame.bench.grid import GRID, shapes_named, work_of
from checksame.bench.results import Benchmark, Machine, Timing, Work
from checksame.problem import Case, Request
from checksame.report.bench.table import bench_fields, bench_text

H100 = Machine("H100", gb_per_s=3099, tflop_per_s=802, launch_us=4.9)


def test_the_grid_has_the_floors_that_an_h100_gives_it():
    floors = [round(H100.floor_us(work_of(case))) for case in GRID]
    assert floors[:16] == [352, 48, 354, 693, 352, 10, 690, 176, 337, 195, 5, 211, 201, 369, 6, 45]
    assert floors[16:26] == [187, 9, 33, 217, 54, 101, 6, 2918, 369, 433]
    assert floors[26:] == [111, 103, 348, 91, 171, 178, 8, 27, 348, 348, 337, 690, 176, 177]


def test_shapes_are_chosen_by_name_or_prefix():
    assert [len(shapes_named(word)) for word in ("decode", "prefill", "mla", "mla-16h", "x")] == [
        6,
        5,
        5,
        1,
        0,
    ]


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("window", [-1, 0, 3])
def test_work_counts_visible_pairs_and_keys(causal, window):
    lengths = [(3, 9), (7, 2), (0, 5), (2, 0)]
    case = Case(tuple(Request(*pair) for pair in lengths), kv_heads=2, causal=causal, window_left=window)
    pairs = [
        (request, key)
        for request, (m, n) in enumerate(lengths)
        for position in range(n - m, n)
        for key in range(n)
        if (not causal or key <= position) and (window < 0 or key >= position - window)
    ]
    work = work_of(case)
    assert work.flops == len(pairs) * 8 * 512
    assert work.bytes == (len(set(pairs)) * 2 + 12 * 8) * 512


def benchmark_of(times):
    works = [Work(shape, "decode", 10**9, 10**8) for shape in ("a", "b")]
    timings = [
        Timing(work.shape, name, "pass", "", 0.5, us, 9.0, True, 7.0)
        if us
        else Timing(work.shape, name, "fail", "wrong")
        for name, each in times.items()
        for work, us in zip(works, each, strict=True)
    ]
    return Benchmark(H100, dict.fromkeys(times, "1"), works, timings)


def test_speedup_is_over_the_fastest_peer_that_was_right():
    times = {"checksame": (50, 100), "checksame-sm80": (40, 10), "one": (100, 800), "two": (200, None)}
    benchmark = benchmark_of(times)
    ours = benchmark.summaries()[0]
    assert (ours.backend, ours.shapes, ours.worst, ours.worst_shape) == ("checksame", 2, 2, "a")
    assert ours.geometric_mean == pytest.approx(4)
    assert benchmark.verdict == "fail"
    timing = bench_fields(benchmark)["shapes"][0]["timings"][0]
    assert (timing["gb_per_s"], timing["tflop_per_s"], timing["fastest_peer"]) == (2000, 20, "one")


def test_the_hosts_time_for_a_run_stands_beside_that_of_plan():
    text = bench_text(benchmark_of({"mine": (50, 100)}))
    assert "plan us  host us" in text
    assert "      9        7" in text


def test_names_cannot_drive_the_terminal():
    text = bench_text(benchmark_of({"\x1b[2J[red]": (1, None)}))
    assert "\x1b" not in text
    assert r"FAIL \x1b[2J[red] on b: wrong" in text
