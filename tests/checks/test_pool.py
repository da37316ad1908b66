import os
from dataclasses import replace
from pathlib import Path

import pytest

from checksame.problem import Case, Request
from checksame.running.isolation import IsolatedRunner
from checksame.running.pool import default_jobs, run_all
from checksame.running.runner import Runner

KERNELS = Path(__file__).with_name("faulty_kernels.py")
CASES = [Case((Request(1, keys),), q_heads=2, kv_heads=1, head_dim=64) for keys in range(1, 31)]


def results(runner, cases, jobs):
    (name,) = [info.name for info in runner.backends]
    return [(ran.case, ran.results[name]) for _, ran in run_all(runner, iter(cases), [name], jobs)]


def tells_its_process(folder, prelude=""):
    (folder / "mine.py").write_text(
        f"import os, checksame\n{prelude}\n"
        "@checksame.backend(declines=lambda case: str(os.getpid()))\n"
        "def attend(batch): ...\n"
    )
    return IsolatedRunner([f"{folder}/mine.py:attend"], "cpu")


def test_workers_share_the_cases_in_order_and_the_extra_ones_end(tmp_path):
    with tells_its_process(tmp_path) as runner:
        cases, ran = zip(*results(runner, CASES, jobs=3), strict=True)
        first, *others = dict.fromkeys(int(result.reason) for result in ran)
        assert (list(cases), len(others)) == (CASES, 2)
        os.kill(first, 0)
        for other in others:
            with pytest.raises(ProcessLookupError):
                os.kill(other, 0)


def test_vast_pools_take_turns(tmp_path):
    lock = tmp_path / "lock"
    (tmp_path / "mine.py").write_text(
        "import os, time, checksame\n"
        "def alone(case):\n"
        f"    os.mkdir({str(lock)!r}), time.sleep(0.02), os.rmdir({str(lock)!r})\n"
        "    return 'alone'\n"
        "@checksame.backend(declines=alone)\n"
        "def attend(batch): ...\n"
    )
    with IsolatedRunner([f"{tmp_path}/mine.py:attend"], "cpu") as runner:
        ran = results(runner, [replace(case, first_page=2**21) for case in CASES], jobs=3)
    assert [result.reason for _, result in ran] == ["alone"] * len(CASES)


def test_a_backend_that_loads_only_once_keeps_one_worker(tmp_path):
    with tells_its_process(tmp_path, "os.mkdir(__file__ + '.lock')") as runner:
        ran = results(runner, CASES, jobs=2)
    assert (len(ran), len({result.reason for _, result in ran})) == (len(CASES), 1)


@pytest.mark.parametrize(("name", "check"), [("segfaults", "crash"), ("hangs", "hang")])
def test_a_loss_is_charged_to_its_own_case(name, check):
    cases = list(CASES)
    cases[14:16] = [replace(case, q_heads=3) for case in cases[14:16]]
    with IsolatedRunner([f"{KERNELS}:{name}"], "cpu", timeout=1.5) as runner:
        ran = results(runner, cases, jobs=2)
    failed = [(result.finding.case, result.finding.check) for _, result in ran if result.outcome != "pass"]
    assert failed == [(cases[14], check), (cases[15], check)]


def test_a_runner_left_early_answers_the_next_question():
    with IsolatedRunner([f"{KERNELS}:plain"], "cpu") as runner:
        stream = run_all(runner, iter(CASES), [runner.backends[0].name], 2)
        for _ in range(12):
            next(stream)
        stream.close()
        assert runner.run(CASES[0]).case == CASES[0]


def test_a_runner_without_a_worker_takes_every_case_itself():
    runner = Runner([f"{KERNELS}:plain"], "cpu")
    assert default_jobs(runner) == 1
    assert [result.outcome for _, result in results(runner, CASES[:3], jobs=2)] == ["pass"] * 3
