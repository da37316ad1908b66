import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from checksame import ChecksameError
from checksame.cli.main import app
from checksame.settings import find_settings


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda text: Path("pyproject.toml").write_text(f"[tool.checksame]\n{text}")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_settings_are_read_as_people_type_and_save_them(tmp_path, encoding):
    text = '[Tool.CheckSame]\r\nBackends = "torch"\r\nHead_Dim = [64, "192/128"]\r\nPROFILE = "Nightly"\r\n'
    (tmp_path / "pyproject.toml").write_bytes(text.encode(encoding))
    expected = {"backends": ["torch"], "head_dim": ["64", "192/128"], "profile": "nightly"}
    assert find_settings(tmp_path).values == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("backend = 'torch'", "no key 'backend'; did you mean 'backends'?"),
        (
            "[tool.checksame.quick]\nexampels = 3",
            "quick has no key 'exampels'; did you mean 'examples'",
        ),
        ("strict = 'no'", "strict must be true or false, not 'no'"),
        ("examples = true", "examples must be a whole number from 1 up"),
        ("time = nan", "time must be a positive number"),
        ("backends = ['torch', 3]", "backends must be a list of strings"),
        ("profile = 'long'", "profile cannot be 'long'; known: quick, nightly"),
        ("max-keys = 1\nmax_keys = 2", "max_keys is given twice"),
        ("strict = yes", "is not valid TOML.*line 2"),
    ],
)
def test_a_mistake_is_named(write, tmp_path, text, message):
    write(text)
    with pytest.raises(ChecksameError, match=message):
        find_settings(tmp_path)


def test_the_nearest_table_counts_up_to_the_root_of_the_repository(write, tmp_path, monkeypatch):
    write("backends = ['k/mine.py:f', 'pkg.attn:f']\ncases = ['mla', 'a.toml']\nsave = 'out'")
    (deep := tmp_path / "deep").mkdir()
    (deep / "pyproject.toml").write_text("not = even [ toml")
    monkeypatch.chdir(deep)
    found = [find_settings(deep).get(key) for key in ("backends", "cases", "save")]
    assert found == [["../k/mine.py:f", "pkg.attn:f"], ["mla", "../a.toml"], Path("../out")]
    (deep / ".git").mkdir()
    assert find_settings(deep).values == {}


def report_of(*words):
    result = CliRunner().invoke(app, [*words, "--json", "report.json", "--junit", "junit.xml"])
    return result.exit_code, json.loads(Path("report.json").read_text())


def test_commands_take_settings_and_flags_replace_them(write):
    write("backends = 'torch'\ncases = 'pages/size-7'\ndevice = 'cpu'\nin-process = true\n"
          "time = 1e-9\nseed = 5\nmax-keys = 9")  # fmt: skip
    for words, name in (([], "pages/size-7"), (["pages/size-1"], "pages/size-1")):
        _, report = report_of("check", *words)
        assert [each["name"] for each in report["cases"] + report["backends"]] == [name, "torch"]
    _, report = report_of("fuzz", "--examples", "3")
    assert (report["examples"], report["seed"]) == (3, 5)


def test_a_bad_setting_ends_a_command_with_status_2_and_its_reports(write):
    write("stritc = true")
    status, report = report_of("check")
    assert (status, report["verdict"]) == (2, "error")
    assert "did you mean 'strict'?" in ElementTree.parse("junit.xml").find(".//error").get("message")
    assert CliRunner().invoke(app, ["check", "--list", "--no-settings"]).exit_code == 0
