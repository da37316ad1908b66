from pathlib import Path
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from checksame.cli.main import app
from checksame.report.junit import Entry, write_junit

KERNELS = Path(__file__).parents[1] / "checks/cpu_kernels.py"
WRONG, DECLINES = f"{KERNELS}:DropsLastKey", f"{KERNELS}:declines"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Gives the status, the root, and each suite's outcomes."""
    monkeypatch.chdir(tmp_path)

    def invoke(*words):
        result = CliRunner().invoke(
            app, [*words, "--device", "cpu", "--in-process", "--junit", "out/junit.xml"]
        )
        root = ElementTree.parse("out/junit.xml").getroot()
        tags = {suite.get("name"): [test[0].tag if len(test) else "" for test in suite] for suite in root}
        return result.exit_code, root, tags

    return invoke


def test_check_has_a_test_for_each_case_and_backend(run):
    status, root, tags = run("check", "pages/size-7", "-b", "torch", "-b", WRONG, "-b", DECLINES)
    assert (status, tags) == (1, {"torch": [""], WRONG: ["failure"], DECLINES: ["skipped"]})
    assert [root.get(key) for key in ("tests", "failures", "errors", "skipped")] == ["3", "1", "0", "1"]
    assert "again: checksame check pages/size-7" in root.find(".//failure").text


def test_fuzz_has_a_test_for_each_finding_with_its_case(run):
    short = (
        "--examples",
        "4",
        "--seed",
        "0",
        "--max-keys",
        "30",
        "--shrink-time",
        "0",
        "--max-findings",
        "1",
    )
    status, root, tags = run("fuzz", "-b", "torch", "-b", WRONG, "--without", "mla", *short)
    assert (status, tags) == (1, {"torch": ["system-out"], WRONG: ["failure"]})
    assert "requests = [" in root.find(".//failure").text


@pytest.mark.parametrize("words", [("pages/size-7", "-b", DECLINES), ("no-such-case",)])
def test_a_job_that_compared_nothing_is_not_green(run, words):
    status, root, _ = run("check", *words)
    assert (status, root.get("errors")) == (2, "1")


def test_text_stays_text(tmp_path):
    odd = "<b>&é]]>\x00\x1b[31m\udc80\uffff"
    write_junit(path := tmp_path / "junit.xml", [Entry(odd, odd, "failure", odd, [odd, "next"])])
    failure = ElementTree.parse(path).find(".//failure")
    assert failure.get("message") == r"<b>&é]]>\x00\x1b[31m\udc80\uffff"
    assert failure.text == f"{failure.get('message')}\nnext"
