import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from checksame.cli.main import app
from checksame.running.runner import Runner

KERNELS = Path(__file__).parents[1] / "checks" / "cpu_kernels.py"
FLASH = f"{KERNELS}:Flash"
QUICK = ["--max-keys", "40", "--without", "mla", "--seed", "0"]


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Gives the result and the JSON report."""
    monkeypatch.chdir(tmp_path)

    def invoke(*words):
        result = CliRunner().invoke(app, [*words, "--device", "cpu", "--json", "report.json"])
        return result, json.loads(Path("report.json").read_text())

    return invoke


def test_flow_1_passes_with_its_append_its_second_run_and_the_pairs(run):
    result, report = run("check", "prefill-parity", "-b", FLASH, "-b", "torch")
    assert (result.exit_code, report["schema"], report["verdict"], report["findings"]) == (0, 1, "pass", [])
    (case,) = report["cases"]
    assert list(case["results"][0]["checks"]) == ["output", "lse", "inputs", "plan-reuse", "append"]
    assert 0 < case["differences"][0]["largest"] < 0.01
    assert f"{case['differences'][0]['largest']:.2e}" in result.output
    assert "not checked: torch: append" in result.output


def test_every_named_case_passes_a_right_kernel(run):
    result, report = run("check", "-b", FLASH)
    assert result.exit_code == 0
    results = [case["results"][0] for case in report["cases"]]
    assert all(r["outcome"] == "pass" or r["reason"].startswith("does not declare") for r in results)
    assert report["coverage"][FLASH]["compared"] >= 60
    assert "reduced for a CPU" in result.output


@pytest.mark.parametrize("case", ["prefill-parity", "pages/length-2049"])
def test_a_kernel_that_drops_one_key_fails(run, case):
    result, report = run("check", case, "-b", f"{KERNELS}:DropsLastKey", "-b", FLASH)
    assert (result.exit_code, report["verdict"]) == (1, "fail")
    (finding,) = report["findings"]
    assert (finding["check"], finding["case"]["name"]) == ("output", case)
    assert "agree with the reference: cpu_kernels.py:Flash" in result.output


def test_a_known_fault_does_not_fail_and_does_not_count_as_compared(run):
    Path("known.toml").write_text('[[fault]]\ntitle = "it raises"\nbackends = "*:raises"')
    words = ["check", "pages/size-7", "--known", "known.toml", "-v", "-b", f"{KERNELS}:raises"]
    assert run(*words)[0].exit_code == 2
    result, report = run(*words, "-b", FLASH)
    assert (result.exit_code, report["findings"], report["known"][0]["title"]) == (0, [], "it raises")
    assert r"no such \x1b[31mkernel [bold]" in result.output


def test_fuzz_saves_a_case_that_check_replays(run):
    words = ["-b", f"{KERNELS}:DropsFullLastPage", "--max-findings", "1", "--save", "my failures"]
    result, report = run("fuzz", *words, *QUICK)
    assert (result.exit_code, report["verdict"]) == (1, "fail")
    (finding,) = report["findings"]
    script = Path(finding["script"])
    assert set(Path("my failures").iterdir()) == {Path(finding["file"]), script, script.with_suffix(".pt.xz")}

    command = shlex.split(result.output.split("again: ")[1].splitlines()[0])
    result, replayed = run(*command[1:])
    found_again = replayed["findings"][0]["message"]
    assert (result.exit_code, found_again) == (1, finding["message"].partition("\ntrigger:")[0])


def test_fuzz_passes_a_plain_function_and_saves_nothing(run):
    result, report = run("fuzz", "-b", f"{KERNELS}:plain", "--examples", "15", *QUICK)
    assert (result.exit_code, report["examples"], report["results"][0]["pass"]) == (0, 15, 15)
    assert not Path("failures").exists()


def test_fuzz_warns_of_a_listed_fault_that_never_shows(run):
    Path("known.toml").write_text('[[fault]]\ntitle = "mended"\nbackends = "*:plain"')
    result, _ = run("fuzz", "-b", f"{KERNELS}:plain", "--examples", "3", "--known", "known.toml", *QUICK)
    assert "stale known fault: 'mended' never showed in 3 examples" in result.output


def test_ctrl_c_keeps_the_findings_so_far(tmp_path):
    words = [sys.executable, "-m", "checksame", "fuzz", "-b", f"{KERNELS}:raises", "--device", "cpu"]
    options = {"cwd": tmp_path, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(words, start_new_session=True, **options) as campaign:
        assert "1 finding" in campaign.stderr.readline()
        os.killpg(campaign.pid, signal.SIGINT)  # as a terminal does
        output, errors = campaign.communicate()
    assert (campaign.returncode, "Traceback" in errors) == (1, False)
    assert "ended early: interrupted" in output
    assert list(tmp_path.glob("failures/*.toml"))


def test_an_interrupted_check_reports_the_cases_so_far_and_does_not_pass(run, monkeypatch):
    whole = Runner.run

    def interrupted(runner, case, *arguments, **options):
        if case.name == "pages/size-7":
            raise KeyboardInterrupt
        return whole(runner, case, *arguments, **options)

    monkeypatch.setattr(Runner, "run", interrupted)
    result, report = run("check", "pages/size-1", "pages/size-7", "-b", "torch", "--in-process")
    assert (result.exit_code, report["error"]) == (2, "interrupted after 1 of 2 cases")
    assert [case["name"] for case in report["cases"]] == ["pages/size-1"]


def test_a_finding_that_cannot_be_saved_is_printed(run):
    Path("file").touch()
    result, _ = run("fuzz", "-b", f"{KERNELS}:raises", "--examples", "1", "--save", "file/folder")
    assert result.exit_code == 1
    assert "requests = [" in result.output


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["check", "prefil-parity"], "did you mean 'prefill-parity'"),
        (["check", "missing.toml"], "cannot read missing.toml"),
        (["check", "huge.toml", "-b", FLASH], "case huge needs about"),
        (["check", "typo.toml", "-b", FLASH], "did you mean 'append'"),
        (["check", "-b", "flashmla"], "backend flashmla is unavailable"),
        (["check", "mla", "-b", f"{KERNELS}:plain"], "nothing was compared"),
        (["fuzz", "-b", f"{KERNELS}:declines", "--examples", "3"], "not today"),
        (["fuzz", "--time", "0"], "--time must be positive"),
        (["fuzz", "--timeout", "0"], "--timeout must be positive"),
        (["fuzz", "--jobs", "2", "--in-process"], "--jobs 2 needs worker processes"),
        (["fuzz", "--options", "softcap"], "did you mean 'soft_cap'"),
        (["fuzz", "--head-dim", "64x"], "--head-dim takes whole numbers"),
    ],
)
def test_a_job_that_cannot_be_done_ends_with_2_and_one_line(run, words, message):
    Path("huge.toml").write_text("requests = [[1, 2000000000]]")
    Path("typo.toml").write_text('requests = [[1, 2]]\nchecks = ["apend"]')
    result, report = run(*words)
    assert (result.exit_code, report["verdict"], report["findings"]) == (2, "error", [])
    assert message in report["error"]
    assert f"checksame: {report['error']}\n" in result.output
    assert "Traceback" not in result.output


def test_backends_lists_a_version_or_a_reason(run):
    result, report = run("backends")
    listed = {entry["name"]: entry for entry in report["backends"]}
    assert result.exit_code == 0
    assert listed["torch"]["version"] in result.output
    assert f"unavailable: {listed['flashmla']['reason']}" in result.output


def test_the_command_line_loads_without_torch():
    code = "import sys, checksame.cli.main; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
