import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from checksame import ChecksameError
from checksame.fuzz import Budget, Campaign, Limits
from checksame.problem import Case, Request
from checksame.running.isolation import IsolatedRunner
from checksame.running.known import KnownFault

KERNELS = Path(__file__).with_name("faulty_kernels.py")
FINE = Case((Request(3, 32),), q_heads=2, kv_heads=1, head_dim=64)
FATAL = replace(FINE, q_heads=3)
SMALL = Limits(keys=40, queries=8, requests=3, page_size=16, elements=2**16, skipped_elements=0)


def isolated(*names, **options):
    return IsolatedRunner([f"{KERNELS}:{name}" for name in names], "cpu", **options)


def outcomes(ran):
    return [result.outcome for result in ran.results.values()]


@pytest.mark.parametrize(
    ("name", "check", "message"),
    [
        ("segfaults", "crash", "in run, the process died of SIGSEGV (faulty_kernels.py:"),
        ("hangs", "hang", "run gave no result within 1.5 s (faulty_kernels.py:"),
    ],
)
def test_a_loss_is_a_finding_and_everyone_goes_on(name, check, message):
    with isolated("plain", name, "Flash", timeout=1.5) as runner:
        ran = runner.run(FATAL, differences=True)
        assert (outcomes(ran), len(ran.differences)) == (["pass", "fail", "pass"], 1)
        finding = ran.with_outcome("fail")[0].finding
        assert (finding.check, finding.case) == (check, FATAL)
        assert message in finding.message
        assert outcomes(runner.run(FINE)) == ["pass"] * 3


def test_an_exit_and_a_kill_fail_and_a_crash_can_be_known():
    known = [KnownFault("it crashes", ("*:segfaults",), checks=("crash",))]
    with isolated("exits", "is_killed", "segfaults", known=known) as runner:
        assert outcomes(runner.run(FATAL)) == ["fail", "fail", "known"]


def test_waiting_for_a_compiler_is_no_hang():
    with isolated("compiles", timeout=1) as runner:
        assert outcomes(runner.run(FINE)) == ["pass"]


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_crash_is_shrunk_and_the_campaign_goes_on(jobs):
    with isolated("segfaults") as runner:
        summary = Campaign(runner, Budget(examples=30), 0, limits=SMALL, jobs=jobs).run()
    (finding,) = summary.findings
    assert (finding.case.q_heads, finding.case.kv_lens, summary.examples) == (3, (1,), 30)


def test_a_crash_at_import_is_an_error(tmp_path):
    (tmp_path / "mine.py").write_text("import os\nos.abort()")
    with pytest.raises(ChecksameError, match=r"while loading the backends, the process died of SIGABRT"):
        IsolatedRunner([f"{tmp_path}/mine.py:attend"], "cpu")


def test_the_fork_server_does_not_touch_cuda():
    """A process that has asked the driver anything cannot fork one that uses the GPU."""
    code = (
        "import torch\n"
        "torch.cuda.is_available = torch.cuda.device_count = torch.cuda._lazy_init = None\n"
        "import checksame.running.isolation"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_closing_ends_the_worker(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import os, checksame\n"
        "@checksame.backend(declines=lambda case: str(os.getpid()))\n"
        "def attend(batch): ...\n"
    )
    with IsolatedRunner([f"{tmp_path}/mine.py:attend"], "cpu") as runner:
        worker = int(runner.run(FINE).with_outcome("unsupported")[0].reason)
        assert worker != os.getpid()
    with pytest.raises(ProcessLookupError):
        os.kill(worker, 0)


@pytest.mark.gpu
def test_an_illegal_access_costs_only_a_restart(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import torch\ndef attend(batch):\n    return batch.q[torch.tensor([10**9], device=batch.device)]\n"
    )
    with IsolatedRunner([f"{tmp_path}/mine.py:attend", "torch"], "cuda") as runner:
        assert outcomes(runner.run(FINE)) == ["fail", "pass"]
