import json

import pytest
from typer.testing import CliRunner

from checksame.bench.results import Job
from checksame.bench.session import measure_all
from checksame.cli.main import app
from checksame.errors import ChecksameError
from checksame.problem import Case, Request
from checksame.problem.case_file import to_toml

KERNELS = """
import os, time
from checksame.backends import Unsupported
from checksame.backends.adapters.torch_sdpa import TorchSdpa

def right(batch, out):
    out.copy_(TorchSdpa(batch.device).run(batch))
def wrong(batch):
    return TorchSdpa(batch.device).run(batch) * 1.1
def right_once(batch, calls=[]):
    calls.append(1)
    return TorchSdpa(batch.device).run(batch) * len(calls)
def raises(batch):
    raise KeyError("lost")
def declines(batch):
    raise Unsupported("not today")
def crashes(batch):
    os._exit(7)
def hangs(batch):
    time.sleep(100)
def synchronises(batch):
    batch.kv_lens.tolist()
    return TorchSdpa(batch.device).run(batch)
def faults(batch):
    return batch.q[batch.kv_lens.long() * 1000]
"""


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(KERNELS)
    (tmp_path / "small.toml").write_text(to_toml(Case((Request(3, 40), Request(1, 7)), "small", kv_heads=2)))

    def run(kernels, *options, device="cpu"):
        backends = [f"--backend=mine.py:{name}" for name in kernels]
        arguments = ["small.toml", *backends, "--device", device, "--repeats=3", "--json=out.json", *options]
        result = CliRunner().invoke(app, ["bench", *arguments])
        report = json.loads((tmp_path / "out.json").read_text())
        timings = [timing for shape in report["shapes"] for timing in shape["timings"]]
        return result, {timing["backend"].removeprefix("mine.py:"): timing for timing in timings}

    return run


def test_a_kernel_without_fp8_queries_is_timed_on_the_same_values_in_16_bits(tmp_path):
    (tmp_path / "wide.py").write_text(
        "import checksame\n"
        "from checksame.backends.adapters.torch_sdpa import TorchSdpa\n"
        "@checksame.backend(fp8_cache=True)\n"
        "def attend(batch):\n"
        "    assert (batch.q.itemsize, batch.k_cache.itemsize) == (2, 1)\n"
        "    return TorchSdpa(batch.device).run(batch)\n"
    )
    (tmp_path / "fp8.toml").write_text(to_toml(Case((Request(3, 40),), fp8_query=True, fp8_cache=True)))
    *_, timing = measure_all(Job((f"{tmp_path}/fp8.toml",), (f"{tmp_path}/wide.py:attend",), "cpu", 1))
    assert (timing.status, timing.message) == ("pass", "")


def test_right_kernels_are_timed_compared_and_drawn(bench, tmp_path):
    pytest.importorskip("matplotlib")
    result, timings = bench(["right"], "--backend=torch", "--plot=plots/out.svg")
    assert result.exit_code == 0, result.output
    assert timings["right"]["speedup"] == timings["torch"]["run_us"] / timings["right"]["run_us"]
    assert "mine.py:right" in result.output
    assert "mine.py:right" in (tmp_path / "plots/out.svg").read_text()


def test_no_failure_is_timed_or_ends_the_run(bench):
    failures = {
        "wrong": "times the error bound",
        "right_once": "the output of the timed calls",
        "raises": "KeyError",
        "declines": "not today",
        "crashes": "exited with status 7",
        "hangs": "no result within 2 s",
    }
    result, timings = bench([*failures, "right"], "--timeout=2")
    assert result.exit_code == 1, result.output
    assert timings["right"]["run_us"] > 0
    for name, message in failures.items():
        assert message in timings[name]["message"]
        assert timings[name]["run_us"] is None
        assert timings[name]["status"] == ("unsupported" if name == "declines" else "fail")


def test_timing_nothing_is_an_error(bench):
    result, _ = bench(["declines"])
    assert result.exit_code == 2
    assert "nothing was timed" in result.output


def test_a_bad_plot_name_is_refused_before_the_run(bench):
    result, timings = bench(["right"], "--plot=out.txt")
    assert (result.exit_code, timings) == (2, {})
    assert ".png" in result.output


def test_an_unknown_shape_is_named():
    with pytest.raises(ChecksameError, match="decoed"):
        next(measure_all(Job(shapes=("decoed",), device="cpu")))


@pytest.mark.gpu
def test_on_a_gpu_graphs_are_used_where_possible_and_a_fault_is_survived(bench):
    result, timings = bench(["faults", "synchronises", "right"], device="cuda")
    assert result.exit_code == 1, result.output
    assert [(t["status"], t["graphed"]) for t in timings.values()] == [
        ("fail", False),
        ("pass", False),
        ("pass", True),
    ]
