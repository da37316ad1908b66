"""Holds today's code to each release. docs/api.md describes the files in a release's folder."""

import ast
import inspect
import re
import tarfile
from importlib import import_module
from pathlib import Path

import pytest
import torch
import typer
from typer.testing import CliRunner

import checksame
import checksame_kernels
from checksame.cli.main import app
from checksame.goldens.inputs import input_digest
from checksame.problem import Tokens
from checksame.problem.named import select

HERE = Path(__file__).parent
RELEASES = sorted(path.parent for path in HERE.glob("*/names.txt"))
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)


def lines(release, name):
    return (release / name).read_text().splitlines()


def incompatibility(old, function):
    """Say why a call that fitted the parameters `old`, such as "(a, b=...)", may not fit `function`."""
    was = ast.parse(f"def f{old}: ...").body[0].args
    only, either = [a.arg for a in was.posonlyargs], [a.arg for a in was.args]
    keywords = {a.arg: default for a, default in zip(was.kwonlyargs, was.kw_defaults, strict=True)}
    positional, now = only + either, inspect.signature(function)
    try:
        required = positional[: len(positional) - len(was.defaults)]
        now.bind(*required, **{name: name for name, default in keywords.items() if default is None})
        now.bind(*only, **{name: name for name in [*either, *keywords]})
        bound = now.bind(*positional, **{name: name for name in keywords}).arguments
    except TypeError as error:
        return str(error)
    moved = [name for name in either if name in now.parameters and bound.get(name) != name]
    return f"{moved[0]} has moved" if moved else None


@pytest.mark.parametrize(
    ("function", "fits"),
    [
        (lambda a, b=0, new=0, *, c=0: 0, True),
        (lambda *arguments, **options: 0, True),
        (lambda a, new=0, b=0, c=0: 0, False),
        (lambda a, b, *, c=0: 0, False),
        (lambda a, b=0, *, c=0, new: 0, False),
        (lambda renamed, b=0, *, c=0: 0, False),
        (lambda a, b=0: 0, False),
    ],
)
def test_a_changed_signature_is_noticed(function, fits):
    assert (incompatibility("(a, b=..., *, c=...)", function) is None) == fits


def find(module, name):
    try:
        home = import_module(module)
        return getattr(home, name) if hasattr(home, name) else import_module(f"{module}.{name}")
    except ImportError:
        return None


def has_member(owner, name):
    return hasattr(owner, name) or any(name in inspect.get_annotations(base) for base in owner.__mro__)


@each_release
def test_names_and_signatures(release):
    breaks = []
    for line in lines(release, "names.txt"):
        names, parameters = re.fullmatch(r"([^(]*)(.*)", line).groups()
        if not line.startswith(" "):
            key = names
            owner = function = find(*key.split(":"))
            breaks += [f"{key} is gone"] if owner is None else []
        elif owner is not None:
            breaks += [f"{key}.{name} is gone" for name in names.split() if not has_member(owner, name)]
            function = getattr(owner, names.strip(), None)
        if parameters and callable(function) and (why := incompatibility(parameters, function)):
            breaks.append(f"{key}, {line.strip()}: {why}")
    assert breaks == []


@each_release
def test_options(release, pytestconfig):
    for line in lines(release, "options.txt"):
        words, options = (part.split() for part in line.split(":"))
        if words == ["pytest"]:
            for option in options:
                pytestconfig.getoption(option)  # raises for an unknown one
            continue
        command = typer.main.get_command(app)
        for word in words:
            command = command.commands[word]
        offered = {name for each in command.params for name in each.opts + each.secondary_opts}
        assert set(options) - offered == {"--help"}, words


@each_release
def test_stored_files_open_and_give_the_same_verdicts(release, tmp_path, monkeypatch):
    with tarfile.open(release / "stored.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    for line in lines(tmp_path, "commands.txt"):
        status, *words = line.split()
        words += ["--in-process", "--device", "cpu"] if words[0] in ("check", "fuzz") else []
        result = CliRunner().invoke(app, words, catch_exceptions=False)
        assert result.exit_code == int(status), f"{line}\n{result.output}"


@each_release
def test_named_cases_keep_their_inputs(release):
    """Users' goldens are tied to these digests."""
    cpu = torch.device("cpu")
    cases = {each.key: each.case for each in select([], cpu) + select([], cpu, full=True)}
    pinned = dict(line.split(maxsplit=1)[::-1] for line in lines(release, "digests.txt"))
    assert {key: input_digest(cases[key], Tokens.generate(cases[key])) for key in pinned} == pinned


def test_the_manual_names_everything_that_the_packages_export():
    page = (HERE.parents[1] / "docs/api.md").read_text()
    exported = [*checksame.__all__, *checksame_kernels.__all__]
    assert [name for name in exported if not re.search(rf"`{name}\b", page)] == []
