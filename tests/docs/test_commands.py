"""The manual's commands: all must parse, and those that need no GPU must run.

They run in a project whose settings keep them short: one named case, small requests, and torch as the
backend where none is named.
"""

import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from checksame.cli.main import app
from checksame.settings import find_settings

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
# For a GPU, other machines, an engine's dumps or minutes of work; their own tests run the last two.
ONLY_PARSED = re.compile(
    r"^checksame (bench|replay|golden record$|mutants(?! --list))"
    r"|(-b|--backend)[ =]flash|ssh=|-n auto|examples/"
)
SETTINGS = """
[tool.checksame]
backends = ["torch"]
cases = ["pages/size-7"]
device = "cpu"
max-keys = 20
shrink-time = 0
quick = { examples = 1 }
"""


def blocks(page, language=r"\w*"):
    found = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [text for kind, text in found if re.fullmatch(language, kind)]


def commands():
    """A remark may follow a command, after a # or a wide gap."""
    lines = (line for page in PAGES for block in blocks(page, "|sh|console") for line in block.splitlines())
    found = (re.match(r"(?:\$ )?((?:checksame|pytest) .*?)(?: +#.*| {3,}.*)?$", line) for line in lines)
    return list(dict.fromkeys(match[1] for match in found if match))


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / "pyproject.toml").write_text(SETTINGS)
    kernel = blocks(ROOT / "docs/own-kernel.md", "python")[0]
    mla = "\nimport checksame\nf = attend\nMine = checksame.backend(mla=True)(lambda b: attend(b))\n"
    (folder / "mine.py").write_text(kernel + mla)
    for name in ("mine.toml", "my.toml"):
        (folder / name).write_text(blocks(ROOT / "docs/cases.md", "toml")[0])
    (folder / "config.json").write_text(blocks(ROOT / "docs/models.md", "json")[0])
    return folder


def parse(words):
    command = typer.main.get_command(app)
    while hasattr(command, "commands") and words[0] != "--help":
        command, words = command.commands[words[0]], words[1:]
    command.make_context("checksame", [word for word in words if word != "--help"])


def prepare(words, project):
    """Makes the inputs that the command names."""
    if words[0] == "diff":
        for name in words[1:3]:
            (project / name).mkdir(parents=True, exist_ok=True)
            np.save(project / name / "layer_0_out.npy", np.arange(8.0))
    if "--golden" in words:
        folder = words[words.index("--golden") + 1]
        CliRunner().invoke(app, ["golden", "record", words[1], "-b", "torch", "--dir", folder])
    for word in words:
        if word.startswith("failures/"):
            (project / word).parent.mkdir(exist_ok=True)
            (project / word).write_text("requests = [[1, 9]]")
    return [*words, "--examples", "2"] if words[0] == "fuzz" else words


@pytest.mark.parametrize("command", commands())
def test_a_command_of_the_manual(command, project, monkeypatch):
    monkeypatch.chdir(project)
    program, *words = shlex.split(command)
    if program == "pytest":
        words += ["--collect-only", "--dist=no", "-n0"] if ONLY_PARSED.search(command) else []
        assert pytest.main([*words, "--capture=sys"]) == 0
        return
    parse(words)
    if not ONLY_PARSED.search(command):
        result = CliRunner().invoke(app, prepare(words, project))
        assert result.exit_code in ((0, 1) if "mutants" in command else (0,)), result.output


def test_the_tests_of_the_pytest_page_pass(project, monkeypatch, capsys):
    monkeypatch.chdir(project)
    monkeypatch.syspath_prepend(project)
    monkeypatch.delitem(sys.modules, "mine", raising=False)  # another test's module of that name
    (project / "from_the_manual.py").write_text(blocks(ROOT / "docs/pytest.md", "python")[0])
    assert pytest.main(["from_the_manual.py", "--capture=sys"]) == 0
    assert "5 passed" in capsys.readouterr().out


def test_the_settings_of_the_manual_are_valid(tmp_path):
    tables = [block for page in PAGES for block in blocks(page, "toml") if "[tool.checksame" in block]
    assert tables
    for table in tables:
        (tmp_path / "pyproject.toml").write_text(table)
        assert find_settings(tmp_path).values


def test_links_lead_to_files():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text())]
    assert [(page.name, link) for page, link in links if not (page.parent / link).exists()] == []
