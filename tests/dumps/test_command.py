import json
import subprocess
import sys
import time
from contextlib import closing

import pytest
import torch
from typer.testing import CliRunner

import checksame
from checksame.cli.main import app
from checksame.dumps import NotSame
from checksame.report.diff.terminal import ProgressLine


@pytest.fixture
def runs(dump, randn):
    good = {f"layer_{n}_forward_{s}_out.pt": randn(2, 64, seed=n) for n in range(3) for s in range(40)}
    return dump(good), dump({**good, "layer_1_forward_21_out.pt": torch.full((2, 64), torch.nan)})


def run(tmp_path, *args):
    result = CliRunner().invoke(app, ["diff", *map(str, args), "--json", str(tmp_path / "report.json")])
    return result, json.loads((tmp_path / "report.json").read_text())


def test_pass(runs, tmp_path):
    result, report = run(tmp_path, *runs, "--steps", "0-20", "--exact")
    assert (result.exit_code, report["schema"], report["verdict"], report["first_divergence"]) == (
        0,
        1,
        "pass",
        None,
    )
    assert result.output.startswith("PASS 63 pairs are identical")


def test_fail(runs, tmp_path):
    result, report = run(tmp_path, *runs)
    first = report["first_divergence"]
    assert (result.exit_code, first["step"], first["layer"], first["name"]) == (1, 21, 1, "out")
    assert (first["details"]["b"], report["first_nan"]["step"]) == ("nan", 21)
    lines = result.output.splitlines()
    assert lines[0] == "FAIL first divergence at step 21, layer 1, out"
    assert ["step", "21", "=N="] in [line.split() for line in lines]
    assert len(lines) < 35


@pytest.mark.parametrize(
    "flags", [["--slice", "5:"], ["--layers", "9"], ["--rtol", "x"], ["--baseline", "absent"]]
)
def test_error(runs, tmp_path, flags):
    result, report = run(tmp_path, *runs, *flags)
    assert (result.exit_code, report["verdict"], report["first_divergence"]) == (2, "error", None)
    assert "internal" not in report["error"]


def test_nothing_is_written_into_a_dump(runs):
    before = sorted(runs[1].iterdir())
    result = CliRunner().invoke(app, ["diff", *map(str, runs), "--json", str(runs[1] / "report.json")])
    assert (result.exit_code, sorted(runs[1].iterdir())) == (2, before)


def test_names_stay_text(dump, tmp_path):
    name = "[red]é\x1b[2J[/x]:smile:"
    result, report = run(tmp_path, *(dump({"x.pt": {name: torch.full((2,), v)}}) for v in (1.0, 2.0)))
    assert "x.[red]é\\x1b[2J[/x]:smile:" in result.output
    assert report["first_divergence"]["name"] == f"x.{name}"


def test_assert_same_raises_with_the_report(runs):
    with pytest.raises(NotSame, match="first divergence at step 21") as raised:
        checksame.assert_same(*runs)
    assert raised.value.report.first_divergence.layer == 1
    assert not raised.value.report


def test_long_runs_show_progress(runs, capsys):
    calls = []
    checksame.diff(*runs, progress=lambda *state: calls.append(state))
    assert {("reading A", 0, 120), ("comparing", 119, 120)} <= set(calls)
    with closing(ProgressLine(quiet_seconds=0.2)) as line:
        line("comparing", 5, 1200)
        time.sleep(0.6)
    assert capsys.readouterr().err.startswith("comparing: 5 of 1,200 (")


def test_a_diff_does_not_import_torch(runs):
    code = "import sys, checksame; checksame.diff(*sys.argv[1:]); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code, *runs], check=False).returncode == 0
