import json
import re
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

MANUAL = (Path(__file__).parents[2] / "docs/own-kernel.md").read_text()
KERNELS = (
    re.search(r"```python\n(.*?)```", MANUAL, re.DOTALL)[1]
    + """
import os
import checksame


def short(batch):
    "In decode, leaves out the newest key."
    lengths = batch.kv_lens.clone()
    batch.kv_lens -= ((batch.qo_indptr.diff() == 1) & (lengths > 1)).int()
    try:
        return attend(batch)
    finally:
        batch.kv_lens.copy_(lengths)


def short_on_odd_pages(batch):
    return short(batch) if batch.page_size % 2 else attend(batch)


def dies(batch):
    return os._exit(3) if batch.page_size == 7 else attend(batch)


def serves_pages_of_7(batch):
    return attend(batch) if batch.page_size == 7 else declines(batch)


def declines(batch):
    raise checksame.Unsupported("not <today>")


class Absent:
    def __init__(self):
        raise checksame.backends.Unavailable("no such chip")


class Broken:
    def __init__(self):
        raise RuntimeError("nvcc failed")
"""
)
SETTINGS = """
[tool.checksame]
cases = ["pages/decode-edges", "pages/size-7", "pages/hnd"]
max-keys = 40
{more}
[tool.checksame.quick]
examples = 3
shrink-time = 0.3
"""


@dataclass
class Run:
    status: int
    output: str
    report: dict

    @property
    def outcomes(self):
        return {test["id"].rpartition("::")[2]: test["outcome"] for test in self.report["tests"]}


@pytest.fixture
def make_project():
    def make(folder, more='device = "cpu"'):
        folder.mkdir(exist_ok=True)
        (folder / "mine.py").write_text(KERNELS)
        (folder / "pyproject.toml").write_text(SETTINGS.format(more=more))
        return folder

    return make


@pytest.fixture
def project(tmp_path, monkeypatch, make_project):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "mine", raising=False)  # another test's module of that name
    return make_project(tmp_path)


@pytest.fixture
def run(project, capsys):
    """Runs pytest in this process, which spares importing torch again."""

    def invoke(*words):
        report = project / "report.json"
        report.unlink(missing_ok=True)
        status = pytest.main(
            ["--capture=sys", "--import-mode=importlib", f"--checksame-json={report}", *words]
        )
        output = "".join(capsys.readouterr())
        return Run(status, output, json.loads(report.read_text()) if report.exists() else {})

    return invoke
