"""The layout of the terminal report. The results are made up, in the numbers that a run on a GPU has."""

from itertools import combinations
from types import SimpleNamespace

import pytest
import torch

from checksame.backends import Contract
from checksame.backends.adapters import BUILT_IN
from checksame.checks import BackendInfo, CaseResult, Finding, Measure, Result
from checksame.problem.named import select
from checksame.report.check.results import CheckReport
from checksame.report.check.text import check_lines
from checksame.running.known import load_faults

GPU = torch.device("cuda")
DEFAULT = [name for name, entry in BUILT_IN.items() if entry.default] + ["routed"]


def report(names, cases=(), odd=()):
    """`odd` has results other than passes, for the first cases in turn."""
    backends = [BackendInfo(name, "vllm 0.35.0, FA3", Contract()) for name in names]
    runner = SimpleNamespace(
        backends=backends, unavailable={}, device=GPU, device_name="NVIDIA H100 80GB HBM3"
    )
    runner.strict, runner.required, rows, odd = False, [], [], list(odd)
    for selected in select(cases, GPU):
        measures = {"output": Measure(share=0.5, error=1e-3), "lse": Measure(share=0.25)}
        results = {
            name: Result(name, "pass", measures=measures, skipped={"append": "has none"}) for name in names
        }
        differences = dict.fromkeys(combinations(names, 2), 2e-3)
        if odd:
            name, outcome, detail = odd.pop()
            found = Finding(
                name, "output", "row 0 is wrong\nit saw too few keys", selected.case, known=detail
            )
            results[name] = Result(name, outcome, measures=measures, finding=found)
            if outcome == "unsupported":
                results[name], differences = Result(name, outcome, "a reason", why=detail), {}
        rows.append((selected, CaseResult(selected.case, results, differences)))
    return CheckReport(runner, rows)


def test_a_default_run_that_passes_fits_one_screen():
    faults = [fault for fault in load_faults() if fault.concerns("flashinfer-fa2", "0.7.8")]
    odd = [("flashinfer-fa2", "known", fault.title) for fault in faults]
    faults = [fault for fault in load_faults() if fault.concerns("flash-attn", "vllm 0.26.0, FA3")]
    odd += [(name, "known", fault.title) for fault in faults for name in ("flash-attn", "flash-attn-unpaged")]
    odd += [("flashmla", "unsupported", why) for why in ("outside", "declined")]
    lines = check_lines(report(DEFAULT, odd=odd))
    assert len(lines) <= 40
    assert max(map(len, lines)) <= 100
    assert sum(line.startswith("known: ") for line in lines) == len({title for *_, title in odd}) - 2
    assert [line.split()[0] for line in lines[2 : 2 + len(DEFAULT)]] == DEFAULT
    assert lines[-1].startswith("PASS: ")
    assert lines[-1].endswith("compared, 1 outside the contract, 1 declined inside it")


@pytest.mark.parametrize(
    ("names", "cases", "verbose", "matrix", "pairs"),
    [
        (DEFAULT, (), False, False, False),
        (DEFAULT, (), True, True, True),
        (DEFAULT[:2], (), False, False, True),
        (DEFAULT, ("mla/decode", "pages/size-7"), False, True, True),
    ],
)
def test_detail_is_shown_on_request_or_for_a_small_run(names, cases, verbose, matrix, pairs):
    text = "\n".join(check_lines(report(names, cases), verbose))
    assert ("0.50/0.25" in text, "2.00e-03" in text) == (matrix, pairs)


def test_a_failure_is_in_full_under_the_files_short_name():
    mine, twins = "/a/long/path/mine.py:attend", ["old/k.py:f", "new/k.py:f"]
    lines = check_lines(report([mine, *twins], odd=[(mine, "fail", "")]))
    assert any(line.startswith("FAIL mine.py:attend  ") for line in lines)
    assert "  it saw too few keys" in lines
    assert "  agree with the reference: old/k.py:f, new/k.py:f" in lines
    assert [line.split()[0] for line in lines if "/a/long" in line] == ["again:"]
    assert lines[-1].startswith("FAIL: ")
