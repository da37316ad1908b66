import json

import pytest
import torch
from typer.testing import CliRunner

import checksame_kernels as ck
from checksame.backends.adapters import BUILT_IN
from checksame.bench.grid import case_of, work_of
from checksame.bench.results import Benchmark, Job
from checksame.bench.session import measure_all
from checksame.bench.study import FULL, NAME, SMALL, TILES
from checksame.cli.commands import bench as command
from checksame.cli.main import app
from checksame_kernels.families import sm80


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", *map(str, arguments)])


def in_this_process(job: Job, progress):
    benchmark, *messages = measure_all(job)
    assert isinstance(benchmark, Benchmark)
    benchmark.timings = [message for message in messages if hasattr(message, "status")]
    return benchmark


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    path = tmp_path_factory.mktemp("study") / "study.json"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(command, "run_benchmark", in_this_process)
        patch.setitem(SMALL.tiles, "torch", TILES["flashinfer-fa3"])
        result = bench(NAME, "--backend=torch", "--device=cpu", "--repeats=1", "--json", path)
    assert result.exit_code == 0, result.output
    return path, result.output


@pytest.mark.parametrize("study", [FULL, SMALL])
def test_shapes_differ_from_the_base_in_one_field_and_count_bytes_as_the_grid_does(study):
    assert all(study.base in study.along(axis).values() for axis in study.axes)
    assert len({shape.name for shape in study.shapes()}) == len(study.shapes())
    for shape in study.shapes():
        assert sum(value != getattr(study.base, name) for name, value in vars(shape).items()) <= 1
        assert work_of(case_of(shape)).bytes == shape.kv_bytes + 2 * shape.row_bytes


@pytest.mark.parametrize(
    ("backend", "padding", "loads"),
    [
        ("flashinfer-decode", 0, 1),
        ("checksame-sm80", 12 / 16, 1),
        ("flash-attn-vllm-fa3", 60 / 64, 1),
        ("checksame-sm90", 60 / 64, 1),
        ("flashinfer-fa3", 127 / 128, 4),
    ],
)
def test_padding_and_loads_of_a_group_of_four(backend, padding, loads):
    assert TILES[backend].padding(4) == padding
    assert TILES[backend].loaded_bytes(FULL.base) == loads * 2**28 + 2**18


def test_the_tiles_name_real_backends_and_our_kernels_rows():
    assert set(TILES) <= set(BUILT_IN)
    assert TILES["checksame-sm80"].rows == sm80.NARROW_ROWS >= max(FULL.axes["group"])
    for cache, dtype in (("bf16", torch.bfloat16), ("fp8", torch.float8_e4m3fn)):
        attention, table = ck.PagedAttention("cpu"), ck.PageTable.from_block_table([[0]], [9], [1], 16)
        attention.plan(
            table, q_heads=4, kv_heads=1, qk_dim=128, dtype=torch.bfloat16, kv_dtype=dtype, kernel="sm90"
        )
        assert TILES["checksame-sm90"].padding(4, cache) == 1 - 4 / attention._plan.schedule.variant.rows


def test_the_report_holds_every_point(measured):
    points = json.loads(measured[0].read_text())["study"]["points"]
    assert [point["shape"] for point in points] == [shape.name for shape in SMALL.shapes()]
    wide = next(point for point in points if point["group"] == 16)
    assert (wide["bytes_read"], wide["bytes_written"]) == (2**17 + 2**13, 2**13)
    assert wide["backends"]["torch"]["bytes_loaded"] == 2**21 + 2**13
    assert all(point["backends"]["torch"]["run_us"] > 0 for point in points)


def test_a_saved_report_gives_the_same_table_and_a_plot(measured, tmp_path):
    pytest.importorskip("matplotlib")
    result = bench("--from", measured[0], "--plot", tmp_path / "again.svg")
    assert (result.exit_code, result.output) == (0, measured[1])
    assert "torch (wgmma, 128 rows for each head)" in (tmp_path / "again.svg").read_text()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"schema": 99}, "schema 99"),
        ({"machine": {}}, "lacks 'device'"),
        ({"shapes": []}, "no report of checksame bench"),
        ({"error": "no GPU"}, "ended with: no GPU"),
    ],
)
def test_an_unusable_report_is_refused(measured, tmp_path, change, message):
    (tmp_path / "bad.json").write_text(json.dumps(json.loads(measured[0].read_text()) | change))
    result = bench("--from", tmp_path / "bad.json")
    assert result.exit_code == 2
    assert message in result.output


def test_a_saved_report_is_never_overwritten(measured):
    before = measured[0].read_text()
    assert bench("--from", measured[0], "--json", measured[0], "--plot=x.txt").exit_code == 2
    assert measured[0].read_text() == before


def test_the_study_runs_alone():
    result = bench(NAME, "mla")
    assert result.exit_code == 2
    assert "run it alone" in result.output
