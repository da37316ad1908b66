import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from checksame.cli.main import app
from checksame.goldens.inputs import input_digest
from checksame.goldens.record import store
from checksame.goldens.store import read_file, read_folder, write_file
from checksame.problem import Case, Request, Tokens

FILE = Path("golden/checksame.safetensors")
CASE = "kv_heads = 2\nrequests = [[20, 40], [2, 0]]\n"


def run(*words):
    result = CliRunner().invoke(app, [*words, "--device", "cpu", "--in-process", "--json", "report.json"])
    return result, json.loads(Path("report.json").read_text())


def record(*words):
    return run("golden", "record", *words, "-b", "checksame")[0]


def check():
    return run("check", "mine.toml", "-b", "torch", "--golden", "golden")


@pytest.fixture(autouse=True)
def _recorded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.toml").write_text(CASE)
    assert record("mine.toml").exit_code == 0


def test_a_recording_stands_beside_live_backends_and_is_labelled():
    result, report = check()
    (recorded,) = report["recorded"]
    assert (result.exit_code, recorded["backend"], recorded["outcome"]) == (0, "checksame (recorded)", "pass")
    assert 0 < recorded["checks"]["output"]["share"] < 1
    assert 0 < recorded["differences"]["torch"] < 0.01
    assert recorded["versions"]["torch"] == torch.__version__
    assert "not run here" in result.output
    assert "checksame  0.1.0" in CliRunner().invoke(app, ["golden", "list", "--dir", "golden"]).output


def test_only_some_rows_are_kept_and_none_that_sees_no_key():
    (recording,) = read_file(FILE)
    assert (len(recording.rows), int(recording.rows[0]), int(recording.rows[-1])) == (64, 0, 20 * 8 - 1)
    assert recording.case["requests"][0] == {"queries": 20, "keys": 40}


@pytest.mark.parametrize(("tensor", "name"), [("out", "output"), ("lse", "lse")])
def test_a_recording_that_departs_from_the_reference_fails(tensor, name):
    (recording,) = read_file(FILE)
    getattr(recording, tensor)[-1] += 0.02
    write_file(FILE, [recording])
    result, report = check()
    assert (result.exit_code, report["findings"][0]["check"]) == (1, name)
    assert "query 19, head 7" in result.output


def test_recordings_alone_do_not_count_as_a_comparison():
    assert run("check", "mine.toml", "-b", "triton", "--golden", "golden")[0].exit_code == 2


@pytest.mark.parametrize("change", ["seed = 1", "sm_scale = 0.1", "causal = false", "dtype = 'bf16'"])
def test_a_golden_of_other_inputs_is_an_error_and_is_not_rewritten(change):
    before = FILE.read_bytes()
    Path("mine.toml").write_text(CASE + change)
    for result in (check()[0], record("mine.toml")):
        assert result.exit_code == 2
        assert "the inputs of mine are no longer those of its golden" in result.output
    assert FILE.read_bytes() == before


def test_replace_rewrites_a_stale_golden_and_keeps_the_others():
    Path("mine.toml").write_text(CASE + "seed = 1")
    assert record("pages/size-1").exit_code == record("mine.toml", "--replace").exit_code == 0
    assert [recording.name for recording in read_file(FILE)] == ["mine", "pages/size-1"]
    assert check()[0].exit_code == 0


def test_a_golden_outlives_a_change_of_pages_and_of_its_files_name():
    Path("mine.toml").write_text(CASE + "page_size = 3\npage_order = 'shuffled'")
    FILE.rename("golden/from-the-lab.safetensors")
    assert [each["outcome"] for each in check()[1]["recorded"]] == ["pass"]


def test_a_large_named_case_is_recorded_as_a_cpu_runs_it():
    assert run("golden", "record", "mla/twins", "-b", "torch")[0].exit_code == 0
    assert [recording.key for recording in read_file(Path("golden/torch.safetensors"))] == [
        "mla/twins (reduced)"
    ]


def test_a_wrong_output_is_not_recorded():
    Path("zeros.py").write_text("def zeros(batch):\n    return batch.q * 0")
    assert run("golden", "record", "pages/size-1", "-b", "zeros.py:zeros")[0].exit_code == 1
    assert list(FILE.parent.iterdir()) == [FILE]


def test_goldens_that_were_asked_for_and_do_not_apply_are_an_error():
    Path("other.toml").write_text(CASE)
    result, _ = run("check", "other.toml", "-b", "torch", "--golden", "golden")
    assert (result.exit_code, "has no golden of other; it holds mine" in result.output) == (2, True)
    result, _ = run("check", "mine.toml", "other.toml", "-b", "torch", "--golden", "golden")
    assert (result.exit_code, "no recording of: other" in result.output) == (0, True)


def test_two_cases_of_one_name_are_refused():
    Path("sub").mkdir()
    Path("sub/mine.toml").write_text(CASE + "seed = 1")
    result = record("mine.toml", "sub/mine.toml", "--replace")
    assert (result.exit_code, "both have a case named mine" in result.output) == (2, True)


def test_recordings_that_are_stored_at_once_are_all_kept():
    (recording,) = read_file(FILE)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: store(FILE.parent, replace(recording, name=f"case-{n}")), range(24)))
    assert len(read_file(FILE)) == 25


def test_a_file_without_a_checksum_is_read():
    with safe_open(FILE, "pt") as file:
        metadata = {key: file.metadata()[key] for key in ("format", "index")}
    save_file({name: tensor.clone() for name, tensor in load_file(FILE).items()}, FILE, metadata)
    assert [each["outcome"] for each in check()[1]["recorded"]] == ["pass"]


def test_an_interrupted_write_leaves_the_old_file(monkeypatch):
    def half(path, data):
        if "safetensors" not in path.name:
            return write_bytes(path, data)
        with path.open("wb") as file:
            file.write(data[:100])
        raise OSError(28, "No space left on device")

    before, write_bytes = FILE.read_bytes(), Path.write_bytes
    monkeypatch.setattr(Path, "write_bytes", half)
    assert "No space left" in record("mine.toml").output
    assert (FILE.read_bytes(), list(FILE.parent.iterdir())) == (before, [FILE])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda: save_file({}, FILE, {"format": "2"}), "has format 2; this checksame reads format 1"),
        (lambda: FILE.write_bytes(FILE.read_bytes()[:-9]), "is no golden file, or a damaged one"),
        (lambda: FILE.write_bytes(FILE.read_bytes()[:-2] + b"xy"), "do not match its checksum"),
        (lambda: save_file({"x": torch.ones(1)}, FILE), "is no golden file"),
        (lambda: write_file(FILE, [replace(r, rows=r.rows + 999) for r in read_file(FILE)]), "does not fit"),
        (lambda: FILE.parent.rename("elsewhere"), "there is no folder of goldens"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused(spoil, message):
    spoil()
    result, _ = check()
    assert result.exit_code == 2
    assert message in result.output


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options", [{}, {"fp8_cache": True, "k_scale": 0.3}, {"kind": "mla", "dtype": "bf16"}]
)
def test_a_gpu_makes_the_same_inputs_as_a_cpu(options):
    case = Case((Request(40, 3000),), **options)
    assert input_digest(case, Tokens.generate(case, "cuda")) == input_digest(case, Tokens.generate(case))


def test_a_golden_has_the_precision_that_a_function_chose_in_the_worker():
    Path("low.py").write_text(
        "import checksame\nfrom checksame.reference import expected\n"
        "@checksame.backend(precision=lambda case: 'low')\n"
        "def attend(batch):\n    return expected(batch.case).out.to(batch.dtype)\n"
    )
    words = ["golden", "record", "pages/decode-edges", "-b", "low.py:attend", "--dir", "low"]
    assert CliRunner().invoke(app, words).exit_code == 0
    assert {recording.precision for recording in read_folder(Path("low"))} == {"low"}
