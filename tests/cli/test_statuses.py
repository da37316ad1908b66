"""The exit status, the reports and the workers of a run that does not go as planned."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from typer.testing import CliRunner

from checksame.cli.main import app
from checksame.problem import Case, Request
from checksame.running.isolation import IsolatedRunner
from checksame.running.known import KnownFault

KERNELS = f"""
import ctypes, os, subprocess, checksame
from pathlib import Path
from checksame.backends.loading import load_target

plain = load_target({f"{Path(__file__).parents[1]}/checks/cpu_kernels.py:plain"!r})

def declines(batch):
    raise checksame.Unsupported("todo")

def serves_pages_of_7(batch):
    return plain(batch) if batch.page_size == 7 else declines(batch)

def lacks_nvcc(batch):
    return plain(batch) if batch.page_size == 7 else subprocess.run(["/nowhere/nvcc"])

def holds_the_gil(batch):
    child = subprocess.Popen(["sleep", "60"])
    Path("pids.part").write_text(f"{{os.getpid()}} {{child.pid}}")
    os.rename("pids.part", "pids")
    ctypes.PyDLL(None).sleep(60)

def waits_for_a_program(batch):
    subprocess.run(["sleep", "60"])

def crashes(batch):
    ctypes.string_at(0)

def exits_in_c(batch):
    ctypes.CDLL(None).exit(0)

def is_interrupted(batch, calls=[]):
    calls.append(None)
    if len(calls) > 9:
        raise KeyboardInterrupt
    return plain(batch)
"""
COMMAND = [sys.executable, "-m", "checksame"]
THREE = ["check", "pages/size-7", "pages/size-1", "pages/length-2049"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("k.py").write_text(KERNELS)


def run(*words):
    return CliRunner().invoke(app, [*words, "--device", "cpu", "--in-process"])


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["-b", "k.py:plain", "-b", "k.py:declines"], 2, "compared nothing (k.py:declines: todo)"),
        (["-b", "k.py:serves_pages_of_7"], 0, "1 compared, 2 declined inside it"),
        (["-b", "k.py:serves_pages_of_7", "--strict"], 1, "it declined 2 of 3 cases inside its own contract"),
        (["-b", "k.py:lacks_nvcc"], 2, "install nvcc or put it on the PATH"),
        (["-b", "k.py:plain", "--known", "known.toml"], 0, "warning: the known fault 't' has no condition"),
    ],
)
def test_the_status_follows_from_what_was_compared(words, status, message):
    Path("known.toml").write_text('[[fault]]\ntitle = "t"\nbackends = "*"')
    result = run(*THREE, *words)
    assert (result.exit_code, message in result.output) == (status, True), result.output


def test_an_interrupted_campaign_is_no_pass():
    result = run("fuzz", "-b", "k.py:is_interrupted", "--seed", "0", "--max-keys", "40", "--json", "r.json")
    assert (result.exit_code, json.loads(Path("r.json").read_text())["verdict"]) == (2, "error")
    assert "interrupted" in result.output


def is_alive(pid):
    stat = Path(f"/proc/{pid}/stat")
    try:
        return stat.read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def eventually(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_terminated_run_leaves_no_process_and_no_stale_report(number):
    report = Path("r.json")
    report.write_text('{"verdict": "pass"}')
    words = ["check", "pages/size-7", "-b", "k.py:holds_the_gil", "--device", "cpu", "--json", "r.json"]
    with subprocess.Popen([*COMMAND, *words], stdout=subprocess.DEVNULL) as process:
        assert eventually(Path("pids").exists, 120)
        process.send_signal(number)
    assert eventually(lambda: not any(map(is_alive, Path("pids").read_text().split())), 10)
    if number == signal.SIGTERM:
        assert (process.returncode, json.loads(report.read_text())["verdict"]) == (2, "error")
    else:
        assert not report.exists()


def test_only_a_compiler_gets_the_long_limit_and_a_cure_must_cure_a_crash():
    known = [KnownFault("shuffled pages", ("*",), cured_by=(("page_order", "consecutive"),))]
    specs = [f"{Path('k.py').absolute()}:{name}" for name in ("waits_for_a_program", "crashes")]
    case = Case((Request(1, 40),), page_order="shuffled")
    with IsolatedRunner(specs, "cpu", timeout=0.5, known=known) as runner:
        hang, crash = runner.run(case).results.values()
    assert (hang.outcome, crash.outcome) == ("fail", "fail")
    assert "while it waits for sleep" in hang.finding.message


def test_an_exit_in_c_under_in_process_is_status_2():
    words = ["check", "pages/size-7", "-b", "k.py:exits_in_c", "--device", "cpu", "--in-process"]
    done = subprocess.run([*COMMAND, *words], capture_output=True, text=True, check=False)
    assert (done.returncode, "before there was a verdict" in done.stderr) == (2, True)


@pytest.mark.parametrize(("target", "status"), [("closed pipe", 0), ("/dev/full", 2)])
def test_output_that_cannot_be_written_claims_no_difference(target, status):
    if target == "closed pipe":
        reader, stdout = os.pipe()
        os.close(reader)
    else:
        stdout = os.open(target, os.O_WRONLY)
    done = subprocess.run([*COMMAND, "--help"], stdout=stdout, stderr=subprocess.PIPE, text=True, check=False)
    os.close(stdout)
    assert (done.returncode, "Traceback" in done.stderr) == (status, False)
