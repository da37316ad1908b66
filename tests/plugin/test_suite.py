"""The tests that --checksame-backend collects."""

import shlex
import subprocess
import sys
from functools import partial
from xml.etree import ElementTree

import pytest
import torch
from hypothesis import settings
from typer.testing import CliRunner

from checksame.cli.main import app

SHORT = "--checksame-backend=mine.py:short"


def test_an_unrelated_run_imports_no_torch(tmp_path):
    (tmp_path / "pyproject.toml").write_text("[tool.checksame]\nbackends = ['torch']\n")
    (tmp_path / "test_other.py").write_text(
        "import sys, pytest\n"
        "@pytest.mark.gpu\n"
        "def test_other():\n"
        "    assert 'checksame.plugin' in sys.modules and not {'torch', 'numpy'} & set(sys.modules)\n"
    )
    done = subprocess.run([sys.executable, "-m", "pytest"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert " 1 passed" in done.stdout


def test_a_right_kernel_passes_and_what_was_not_tried_is_skipped(run):
    ran = run("--checksame-backend", "mine.py:attend", "-rs")
    assert (ran.status, ran.report["verdict"], ran.report["findings"]) == (0, "pass", [])
    for name in ("case[pages/size-7]", "fuzz[output]", "fuzz[census]", "fuzz[poison]", "fuzz[steps]"):
        assert ran.outcomes[name] == "passed"
    for name in ("case[pages/hnd]", "fuzz[append]", "fuzz[stream]", "fuzz[merge]"):
        assert ran.outcomes[name] == "skipped"
    assert "unsupported: does not declare hnd" in ran.output
    assert "not checked: lse (returns no LSE)" in ran.output


def test_k_x_lf_and_junitxml_work(run, project):
    ran = run(SHORT, "-k", "pages", "--junitxml=junit.xml")
    assert list(ran.outcomes.values()) == ["failed", "failed", "skipped"]
    (failure, _) = ElementTree.parse("junit.xml").iter("failure")
    assert "leaves out the newest key" in failure.text
    assert [len(finding["tests"]) for finding in ran.report["findings"]] == [2]

    assert list(run(SHORT, "--lf", "-x").outcomes) == ["case[pages/decode-edges]"]
    assert list(run(SHORT, "--lf").outcomes) == ["case[pages/decode-edges]", "case[pages/size-7]"]


def test_a_fuzzed_failure_is_saved_repeatable_and_replays(run, project):
    rare = f"{SHORT}_on_odd_pages"  # the first example passes
    first, second, third = (
        run(rare, "-k", "output", "--checksame-examples=20", f"--checksame-save={folder}")
        for folder in ("failures", "others", "failures")
    )
    assert first.status == second.status == third.status == 1
    assert first.report["tests"] == second.report["tests"]
    assert [ran.report["tests"][0]["compared"] > 1 for ran in (first, third)] == [True, False]  # tried first
    (finding,) = first.report["findings"]
    (command,) = (line.partition("again: ")[2] for line in finding["lines"] if "again: " in line)
    assert (project / finding["file"]).with_suffix(".py").exists()
    assert CliRunner().invoke(app, [*shlex.split(command)[1:], "--device", "cpu"]).exit_code == 1


@pytest.mark.parametrize(
    ("flags", "status"), [([], 0), (["--checksame-require"], 1), (["--checksame-strict"], 1)]
)
def test_declining_most_of_ones_own_contract_fails_on_request(run, flags, status):
    cases = [f"--checksame-case=pages/{name}" for name in ("size-7", "size-1", "decode-edges")]
    ran = run("--checksame-backend=mine.py:serves_pages_of_7", "-k", "pages/", *cases, *flags)
    assert (ran.status, "declined 2 of 3 cases" in ran.output) == (status, bool(status))


def test_a_crash_fails_one_test(run):
    ran = run("--checksame-backend=mine.py:dies", "-k", "size-7 or edges", "--checksame-case=pages/size-7",
              "--checksame-case=pages/decode-edges")  # fmt: skip
    assert list(ran.outcomes.values()) == ["failed", "passed"]
    assert "exited with status 3" in ran.output


def test_a_listed_fault_is_an_expected_failure(run, project, make_project):
    make_project(project, 'device = "cpu"\nknown = "known.toml"\nbackends = "mine.py:short"')
    (project / "known.toml").write_text('[[fault]]\ntitle = "newest key"\nbackends = "*:short"\n')
    ran = run("--checksame", "-k", "edges")
    assert (ran.status, ran.report["known"][0]["title"]) == (0, "newest key")
    assert "1 xfailed" in ran.output


def test_settings_name_the_same_tests_from_a_subfolder(run, project, make_project, monkeypatch):
    make_project(project, 'device = "cpu"\nbackends = ["mine.py:attend"]')
    (project / "deep").mkdir()
    monkeypatch.chdir("deep")
    (test,) = run("--checksame", "-k", "size-7").report["tests"]
    assert (test["id"], test["outcome"]) == ("checksame::mine.py:attend::case[pages/size-7]", "passed")


@pytest.mark.parametrize(
    ("backend", "reason"),
    [("mine.py:Absent", "no such chip"), ("mine.py:declines", "not <today>"), ("flashmla", "CUDA")],
)
def test_skipping_everything_is_said_and_can_be_made_a_failure(run, backend, reason):
    words = (f"--checksame-backend={backend}", "-k", "size-7 or output", "-rs")
    ran = run(*words)
    assert (ran.status, set(ran.outcomes.values()), ran.report["verdict"]) == (0, {"skipped"}, "error")
    assert reason in ran.output
    assert "NOTHING WAS COMPARED" in ran.output
    assert run(*words, "--checksame-require").status == 1


def test_require_wants_a_gpu_unless_the_cpu_is_named(run, project, make_project, monkeypatch):
    make_project(project, more="")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    words = ("--checksame-backend=torch", "-k", "size-7", "--checksame-require")
    assert "torch sees no GPU" in (ran := run(*words)).output
    assert ran.status == 1
    assert run(*words, "--checksame-device=cpu").status == 0


def test_the_nightly_profile_draws_anew_and_a_seed_repeats_it(run, monkeypatch, request):
    words = ("--checksame-backend=torch", "-k", "output", "--checksame-profile=nightly")
    words += ("--checksame-examples=1",)
    seeds = iter([11, 12])
    request.addfinalizer(partial(settings.load_profile, "checksame-quick"))
    monkeypatch.setattr("secrets.randbelow", lambda _: next(seeds))
    first, second, repeated = run(*words), run(*words), run(*words, "--checksame-seed=11")
    assert "--checksame-seed=11" in first.output
    assert not settings.default.derandomize
    assert first.report["tests"] == repeated.report["tests"] != second.report["tests"]


@pytest.mark.parametrize(
    ("word", "status", "message"),
    [
        ("--checksame-backend=mine.py:atend", 2, "did you mean 'attend'?"),
        ("--checksame-backend=mine.py:Broken", 2, "nvcc failed"),
        ("--checksame-backend=flashinfr", 2, "no backend is named 'flashinfr'"),
        ("--checksame-case=pages/size7", 2, "did you mean 'pages/size-7'?"),
        ("--checksame-examples=0", 4, "must be positive"),
    ],
)
def test_mistakes_are_one_error(run, word, status, message):
    ran = run("--checksame-backend=torch", word)
    assert (ran.status, ran.report.get("tests", [])) == (status, [])
    assert message in ran.output
    assert "Traceback" not in ran.output


def test_a_mistyped_setting_is_a_usage_error(run, project, make_project):
    make_project(project, "stritc = true")
    assert (ran := run()).status == 4
    assert "did you mean 'strict'?" in ran.output


@pytest.mark.gpu
def test_the_suite_runs_on_the_gpu(run, project, make_project):
    make_project(project, more="")
    ran = run("--checksame-backend=mine.py:attend", "--checksame-require", "-k", "size-7 or stream")
    assert (ran.status, set(ran.outcomes.values())) == (0, {"passed"})
    assert {test["device"] for test in ran.report["tests"]} == {torch.cuda.get_device_name()}
