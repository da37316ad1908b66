import json

import pytest
import torch
from typer.testing import CliRunner

import checksame_kernels as ck
from checksame.cli.main import app
from checksame.mutants.catalogue import mutants
from checksame.mutants.edited import Edited
from checksame.mutants.hunt import hunt
from checksame.mutants.kinds import Mutant
from checksame.mutants.model import Model
from checksame.problem import Case, Request
from checksame.report.mutants import MutantsReport
from checksame.running.runner import Runner

CPU = torch.device("cpu")


def invoke(*words):
    return CliRunner().invoke(app, ["mutants", "--device", "cpu", *map(str, words)])


def test_it_reports_how_each_was_caught(tmp_path):
    ran = invoke(
        "empty-request-unwritten", "writes-past-*", "--suite-examples", 0, "--json", tmp_path / "m.json"
    )
    report = json.loads((tmp_path / "m.json").read_text())
    assert (ran.exit_code, report["verdict"], report["caught"]) == (0, "pass", 2)
    assert [entry["finding"]["check"] for entry in report["mutants"]] == ["output", "guards"]
    assert "checksame caught 2 of 2" in ran.output


def test_a_miss_is_status_1():
    ran = invoke("decode-step-keeps-page-list", "--time", 1e-6, "--suite-examples", 0)
    assert (ran.exit_code, "MISSED" in ran.output) == (1, True)


@pytest.mark.parametrize(("words", "said"), [(["nothing"], "no mutant is named"), (["--time", 0], "--time")])
def test_mistakes(words, said):
    ran = invoke(*words)
    assert (ran.exit_code, said in ran.output) == (2, True)


def test_the_list():
    assert len(invoke("--list").output.splitlines()) == len(mutants())


def test_a_failure_that_the_original_shares_is_no_catch(monkeypatch):
    monkeypatch.setattr(Mutant, "original", property(lambda mutant: mutant.kernel))
    found = hunt(mutants(["empty-request-unwritten"])[0], CPU, 20, 0)
    assert (found.false_alarm, found.caught) == (True, False)
    assert MutantsReport(0, "cpu", 20, 0, [found]).verdict == "fail"


def test_the_totals_compare_equal_numbers_of_examples():
    found = hunt(mutants(["empty-request-unwritten"])[0], CPU, 20, 0)
    for examples, count in ((found.examples, 1), (found.examples - 1, 0)):
        report = MutantsReport(0, "cpu", 20, examples, [found], {"vllm": {}})
        assert report.lines()[-1] == f"within {examples} examples: checksame {count}, vllm 0"


def test_most_torch_mutants_are_right_on_an_ordinary_case():
    kernels = [m.kernel for m in mutants() if m.original is Model]
    case = Case((Request(1, 40), Request(8, 30)), q_heads=4, kv_heads=2, page_order="shuffled")
    passed = Runner([Model, *kernels], "cpu", known=[]).run(case, explain=False).with_outcome("pass")
    assert passed[0].backend == "Model"
    assert len(passed) > 0.9 * len(kernels)


@pytest.mark.skipif(bool(ck.unavailable_reason("cpu")), reason="needs a C++ compiler")
def test_an_edit_reaches_its_own_kernel_and_no_other():
    edited = mutants(["cuda-window-one-wider"])[0].kernel
    case = Case((Request(4, 40),), q_heads=1, head_dim=64, window_left=9)
    results = Runner([edited, Edited], "cpu", known=[]).run(case).results
    assert [result.outcome for result in results.values()] == ["fail", "pass"]
    assert "window_left 10, not 9" in results[edited.__name__].finding.message
