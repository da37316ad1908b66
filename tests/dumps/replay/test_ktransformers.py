import json
import shutil
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

import checksame
from checksame.cli.main import app

GIVEN = {"sm_scale": "192**-0.5", "kv_len": 70}
FLAGS = ["--sm-scale", "0.0722", "--kv-len", "70"]


@pytest.fixture(scope="module")
def clean(ktransformers):
    return ktransformers("flashinfer")


def run(*words):
    return CliRunner().invoke(app, list(map(str, words)))


@pytest.mark.parametrize("kv_len", [70, "72@7", "65@0"])
def test_a_right_dump_replays_as_right(ktransformers, kv_len):
    report = checksame.replay(ktransformers(), sm_scale=192**-0.5, kv_len=kv_len)
    assert (report.verdict, report.counts()) == ("pass", {"right": 6})


def test_a_filter_does_not_move_the_first_step(clean):
    assert checksame.replay(clean, steps=7, **GIVEN).counts() == {"right": 2}


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"kv_len": 70}, "--sm-scale"),
        ({"sm_scale": 0.07}, "--kv-len N .the keys at step 5; 70 if"),
        ({"sm_scale": 0.07, "kv_len": 128}, "--kv-len 128 gives 129 keys at step 6"),
        ({"sm_scale": "big", "kv_len": 70}, "--sm-scale has the value"),
        ({"sm_scale": 0.07, "kv_len": "70@"}, "--kv-len has the value"),
        ({**GIVEN, "layers": 9}, "leave none"),
    ],
)
def test_what_is_lacking_is_asked_for(clean, given, named):
    with pytest.raises(checksame.ChecksameError, match=named):
        checksame.replay(clean, **given)


def test_a_cache_elsewhere(ktransformers, clean):
    bare = ktransformers(cache=False)
    with pytest.raises(checksame.ChecksameError, match="--kv-cache"):
        checksame.replay(bare, **GIVEN)
    assert checksame.diff(clean, bare, **GIVEN).verdict == "error"
    assert checksame.replay(bare, kv_cache=clean.parent / "kv_cache_flashinfer", **GIVEN)


def test_a_damaged_cache_is_named_and_the_rest_replayed(ktransformers):
    folder = ktransformers()
    (folder.parent / "kv_cache_triton/layer_0.pt").write_bytes(b"")
    report = checksame.replay(folder, **GIVEN)
    assert (report.verdict, report.counts()) == ("error", {"right": 3})
    assert "layer_0.pt: the file is empty" in str(report)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"hide": -1}, "it leaves out the newest key"),
        ({"scale": 576**-0.5}, "it used scale 0.0417, not 0.0722"),
    ],
)
def test_diff_names_the_side_and_the_cause(ktransformers, clean, fault, cause):
    wrong = ktransformers(**fault)
    for sides, culprit in (((clean, wrong), "b"), ((wrong, clean), "a")):
        first = checksame.diff(*sides, **GIVEN).first_divergence
        assert (first.step, first.layer, first.name, first.culprit) == (6, 1, "attn_output", culprit)
        assert first.cause.startswith(f"{culprit.upper()} is wrong: {cause}")


def test_a_fault_inside_the_drift_is_found(ktransformers, clean):
    wrong = ktransformers(scale=0.0745, drift=0.03)
    assert checksame.diff(clean, wrong).ok
    assert checksame.diff(clean, wrong, replay=False, **GIVEN).ok
    assert checksame.diff(clean, wrong, atol=1, **GIVEN).ok
    assert checksame.diff(clean, wrong, **GIVEN).first_divergence.culprit == "b"


def test_inputs_that_differ_clear_both(ktransformers, clean):
    first = checksame.diff(clean, ktransformers(q_pe=2), **GIVEN).first_divergence
    assert (first.name, first.culprit) == ("q_pe", "neither")
    assert first.cause == "both are right; their inputs already differ in q_pe (50%)"


def test_both_wrong_points_at_the_options(ktransformers, clean):
    first = checksame.diff(clean, ktransformers(), sm_scale=576**-0.5, kv_len=70).first_divergence
    assert (first.step, first.layer, first.culprit) == (5, 0, "both")
    assert "--sm-scale" in first.cause


def test_without_the_options_diff_asks_and_needs_no_torch(ktransformers, clean):
    code = "import sys, checksame; print(checksame.diff(*sys.argv[1:])); sys.exit('torch' in sys.modules)"
    done = subprocess.run(
        [sys.executable, "-c", code, clean, ktransformers(scale=1)], capture_output=True, text=True
    )
    assert done.returncode == 0
    assert "which side is wrong is unknown: give what the dump lacks: --sm-scale" in done.stdout


def test_other_backends_run_on_the_same_inputs(ktransformers):
    @checksame.backend(mla=True)
    def zeros(batch):
        return torch.zeros(batch.out_shape, dtype=batch.dtype)

    report = checksame.replay(ktransformers(hide=-1), backends=["torch", zeros], **GIVEN)
    counts = [report.counts(who) for who in ("dumped", "torch", "zeros")]
    assert counts == [{"right": 5, "wrong": 1}, {"right": 6}, {"wrong": 6}]


def test_a_backend_that_takes_no_call_is_an_error(clean):
    report = checksame.replay(clean, backends=lambda batch: None, **GIVEN)
    assert report.error == "<lambda> ran no call: does not declare mla"


def test_the_commands(ktransformers, clean, tmp_path):
    wrong, report = ktransformers(hide=-1), tmp_path / "report.json"
    assert [run("replay", *words).exit_code for words in ([clean, *FLAGS], [clean], [tmp_path])] == [0, 2, 2]
    assert run("replay", wrong, *FLAGS, "--save", wrong / "cases").exit_code == 2
    assert run("replay", wrong, *FLAGS, "--json", report).exit_code == 1
    first = json.loads(report.read_text())["first_wrong"]
    assert (first["step"], first["layer"], first["cause"]) == (6, 1, "it leaves out the newest key")
    result = run("diff", clean, wrong, *FLAGS, "--json", report)
    assert result.stdout.splitlines()[1] == "  B is wrong: it leaves out the newest key"
    assert (result.exit_code, json.loads(report.read_text())["first_divergence"]["culprit"]) == (1, "b")


SHORT_KERNEL = """
import checksame

@checksame.backend(mla=True)
def short(batch):
    k = batch.unpaged()[0][:-1, 0].float()
    return ((batch.q.float() @ k.T * batch.sm_scale).softmax(-1) @ k[:, :512]).to(batch.dtype)
"""


def test_a_saved_case_can_be_mailed_and_checked(ktransformers, clean, tmp_path):
    (saved,) = checksame.diff(
        clean, ktransformers(hide=-1), save=tmp_path / "out", **GIVEN
    ).first_divergence.saved
    case = shutil.move(saved.parent, tmp_path / "elsewhere") / saved.name
    tokens = checksame.Batch(checksame.problem.case_file.read_cases(case)[0]).unpaged()[0]
    assert torch.equal(tokens, torch.load(clean.parent / "kv_cache_flashinfer/layer_1.pt").flatten(0, 1)[:71])
    (tmp_path / "kernel.py").write_text(SHORT_KERNEL)
    assert run("check", case, "--in-process", "-b", "torch").exit_code == 0
    result = run("check", case, "--in-process", "-b", f"{tmp_path / 'kernel.py'}:short")
    assert (result.exit_code, "leaves out the newest key" in result.output) == (1, True)

    case.write_text(case.read_text().replace("keys = 71", "keys = 70"))
    result = run("check", case, "--in-process", "-b", "torch")
    assert (result.exit_code, "its case needs torch.bfloat16 [70, 1, 576]" in result.output) == (2, True)
