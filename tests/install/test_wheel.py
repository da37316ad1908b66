"""Installs a wheel and a git URL outside the checkout. The new environments borrow this one's libraries."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
INSTALLED_AS = {
    "harness/checksame": "checksame",
    "kernels/checksame_kernels": "checksame_kernels",
    "cases": "checksame/cases",
    "golden": "checksame/golden",
}
OFFLINE = ("--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--disable-pip-version-check")


def files_in(folder):
    found = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in found}


def run(*command, cwd=None, status=0, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == status, done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    for name in INSTALLED_AS:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--wheel-dir", folder, source)
    return next(folder.glob("*.whl"))


def install(what, folder):
    """Gives the environment's bin and site-packages."""
    venv.create(folder, symlinks=True)
    (site,) = folder.glob("lib/python*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    run(folder / "bin/python", "-m", "pip", "install", *OFFLINE, "--ignore-installed", what)
    return folder / "bin", site


def test_the_wheel_holds_every_file_of_the_tree_and_no_other(source, wheel):
    tree = {f"{to}/{name}" for folder, to in INSTALLED_AS.items() for name in files_in(source / folder)}
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert packed == tree


def test_the_wheel_runs_and_writes_nothing_where_it_is_installed(wheel, tmp_path):
    programs, site = install(wheel, tmp_path / "environment")
    before, work = files_in(site), tmp_path / "work"
    for name in "ab":
        (work / name).mkdir(parents=True)
        np.save(work / name / "layer_0_out.npy", np.arange(8.0) + (name == "b"))

    def checksame(*words, **more):
        return run(programs / "checksame", *words, cwd=work, CHECKSAME_CACHE=str(tmp_path / "cache"), **more)

    imported = checksame("--help", PYTHONVERBOSE="1").stderr
    assert f"{site}/checksame/cli/main.py" in imported
    assert "import 'typer'" in imported
    assert "import 'torch'" not in imported

    checksame("check", "pages/size-7", "-b", "checksame", "--device", "cpu", "--recorded", "--json", "c.json")
    assert json.loads((work / "c.json").read_text())["cases"][0]["results"][0]["outcome"] == "pass"
    (work / "zeros.py").write_text("def run(batch):\n    return batch.q * 0\n")
    short = ("--examples", "1", "--shrink-time", "10", "--max-keys", "9", "--seed", "0", "--device", "cpu")
    checksame("fuzz", "-b", "zeros.py:run", *short, status=1)
    assert {path.suffix for path in (work / "failures").iterdir()} == {".toml", ".py", ".xz"}
    checksame("diff", "a", "b", status=1)
    assert "--checksame-backend" in run(programs / "python", "-m", "pytest", "--help", cwd=work).stdout
    assert files_in(site) == before


def test_a_git_url_installs_the_same_files(source, wheel, tmp_path):
    author = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for words in (("init", "-q"), ("add", "."), (*author, "commit", "-qm", "all")):
        run("git", *words, cwd=source)
    programs, site = install(f"git+{source.as_uri()}", tmp_path / "environment")
    installed, archive = files_in(site), zipfile.ZipFile(wheel)
    packed = [name for name in archive.namelist() if not name.endswith("/RECORD")]
    assert [name for name in packed if installed.get(name) != archive.read(name)] == []
    assert "fuzz" in run(programs / "checksame", "--help", cwd=tmp_path).stdout
