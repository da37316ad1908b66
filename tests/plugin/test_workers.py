"""Several workers through pytest-xdist."""

import json
import subprocess
import sys
from types import SimpleNamespace

import execnet
import pytest
import torch

from checksame.plugin.choices import Choices
from checksame.plugin.workers import Workers

# One connection, on a free port of the loopback interface.
SERVER = """
from execnet.gateway_base import get_execmodel
from execnet.script import socketserver

socketserver.execmodel = get_execmodel("main_thread_only")
socket = socketserver.bind_and_listen(("127.0.0.1", 0), socketserver.execmodel)
print(socket.getsockname()[1], flush=True)
socketserver.startserver(socket)
"""


def run_in(folder, *words):
    command = [sys.executable, "-m", "pytest", "--checksame-json=report.json", *words]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=200)
    assert done.returncode == 1, done.stdout + done.stderr
    return done.stdout, json.loads((folder / "report.json").read_text())


def test_local_workers_draw_apart_and_their_findings_merge(tmp_path, make_project):
    words = ("--checksame-backend=mine.py:short", "-k", "edges or output", "--checksame-examples=20")
    output, report = run_in(make_project(tmp_path), *words, "-n2", "--dist=each")
    seeds = {test["worker"]: test["seed"] for test in report["tests"] if test["seed"] is not None}
    assert (set(seeds), len(set(seeds.values()))) == ({"gw0", "gw1"}, 2)
    (finding,) = (each for each in report["findings"] if each["cause"] == "missing-keys")
    assert len(finding["tests"]) >= 3
    assert (tmp_path / finding["file"]).exists()
    assert f"failed {len(finding['tests'])} tests" in output


def test_a_worker_behind_a_socket_sends_its_findings_home(tmp_path, make_project):
    """The controller's folder has neither the kernel nor the settings."""
    far, home = make_project(tmp_path / "far"), tmp_path / "home"
    home.mkdir()
    with subprocess.Popen(
        [sys.executable, "-c", SERVER], cwd=far, stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            gateway = f"--tx=socket=127.0.0.1:{int(server.stdout.readline())}//chdir={far}"
            words = ("--checksame-backend=mine.py:short", "-k", "output", "--checksame-examples=20")
            output, report = run_in(home, *words, "-d", gateway)
        finally:
            server.kill()
    assert len(report["findings"]) == 1, output
    (finding,) = report["findings"]
    assert "requests = [" in (home / finding["file"]).read_text()
    assert not (far / "failures").exists()


def node(name, spec):
    config = SimpleNamespace(getoption=lambda _: "load")
    return SimpleNamespace(
        gateway=SimpleNamespace(id=name, spec=execnet.XSpec(spec)), config=config, workerinput={}
    )


def test_ranks_count_on_each_machine_and_a_replacement_takes_the_free_one():
    """Only parses the specifications; nothing connects."""
    workers = Workers(SimpleNamespace(seed=7))
    specs = [
        "popen",
        "ssh=a.invalid",
        "popen",
        "ssh=-p 22 me@a.invalid",
        "socket=b.invalid:1",
        "socket=127.0.0.1:1",
    ]
    nodes = [node(f"gw{number}", spec) for number, spec in enumerate(specs)]
    for each in nodes:
        workers.pytest_configure_node(each)
    assert [each.workerinput["checksame"]["rank"] for each in nodes] == [0, 0, 1, 1, 0, 2]
    workers.pytest_testnodedown(nodes[2])
    workers.pytest_configure_node(late := node("gw9", "popen"))
    assert late.workerinput["checksame"] == {"rank": 1, "seed": 7, "stream": ""}


@pytest.mark.parametrize(("rank", "device"), [(0, "cuda:0"), (3, "cuda:3"), (5, "cuda:1")])
def test_a_rank_picks_a_gpu(rank, device, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    config = SimpleNamespace(
        workerinput={"checksame": {"rank": rank}},
        invocation_params=SimpleNamespace(dir=tmp_path),
        rootpath=tmp_path,
        getoption=lambda *_: None,
    )
    assert Choices(config).device == device
