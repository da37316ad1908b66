"""What a finding says: its cause, how ordinary its trigger is, and any earlier call that it needs."""

import re
import runpy
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from checksame.checks import Finding
from checksame.fuzz import Budget, Campaign, Limits, Scope
from checksame.fuzz.findings.grouping import Group
from checksame.fuzz.findings.shrinking import Shrinker
from checksame.problem import Case, Request
from checksame.problem.case_file import read_cases, to_toml
from checksame.running.isolation import IsolatedRunner
from checksame.running.runner import Runner

KERNELS = Path(__file__).with_name("imitations.py")
kernels = SimpleNamespace(**runpy.run_path(str(KERNELS)))
HEADS = {"q_heads": 4, "kv_heads": 2, "head_dim": 64}


def shrunk(kernel, case):
    runner = Runner([kernel], "cpu")
    (result,) = runner.run(case, explain=False).results.values()
    return Shrinker(runner, result.finding, runner.backends[0].contract, seconds=600).shrink()


def test_lost_values_are_told_from_lost_keys():
    case = Case((Request(6, 20),), **HEADS, causal=False, window_left=3, window_right=3)
    finding = shrunk(kernels.MasksVByTheFirstRow, case)
    assert finding.cause == "lost-values"
    assert finding.case.total_keys <= 4
    assert "trigger: ordinary values" in finding.message


@pytest.mark.parametrize(
    ("kernel", "fields", "cause", "threshold"),
    [
        (kernels.MasksWithMinus10000, {"window_left": 7, "values": "level"}, "finite-mask", 10_000),
        (kernels.SinkOutsideTheMaximum, {"sinks": True, "values": "shifted"}, "sink-overflow", 88),
    ],
)
def test_a_fault_of_large_scores_gets_its_cause_and_its_threshold(kernel, fields, cause, threshold):
    finding = shrunk(kernel, Case((Request(1, 40),), **HEADS, dtype="bf16", **fields))
    assert (finding.cause, finding.case.q_heads) == (cause, 1)
    assert finding.case.total_keys <= 3
    said = re.search(r"trigger: from scores of -([\d,]+) down", finding.message)[1]
    assert float(said.replace(",", "")) == pytest.approx(threshold, rel=0.12)


@pytest.mark.parametrize(
    ("kernel", "always"), [(kernels.IgnoresSpans, True), (kernels.KeepsSpansWithinATile, False)]
)
def test_a_mistake_that_similar_inputs_refute_needs_a_further_condition(kernel, always):
    case = Case((Request(2, 17),), **HEADS, spans=(((15, 16),),))
    (result,) = Runner([kernel], "cpu").run(case).results.values()
    assert "ignores the spans" in result.finding.message
    assert ("needs a further condition" in result.finding.message) != always


def test_a_mistake_that_only_the_smallest_case_fits_is_not_named():
    finding = shrunk(kernels.LosesKey20, Case((Request(1, 40),), **HEADS))
    assert (finding.case.kv_lens, finding.cause) == ((21,), "missing-keys")
    assert "the first missing is key 20" in finding.message
    assert "newest" not in finding.message


def test_the_sink_of_another_head_is_named():
    case = Case((Request(1, 3),), q_heads=6, kv_heads=2, head_dim=64, sinks=True)
    (result,) = Runner([kernels.TakesTheNextHeadsSink], "cpu").run(case).results.values()
    assert "the sink of its head (h + 1) % 3" in result.finding.message


def test_weights_that_underflow_under_a_tokens_scale_are_no_finding():
    case = Case((Request(1, 113),), q_heads=64, kv_heads=1, dtype="fp16", values="level", strength=0.01)
    case = case.edit(sinks=True, cache_format="fp8_per_token_head")
    (result,) = Runner([kernels.scales_the_weights], "cpu").run(case, explain=False).results.values()
    assert result.outcome == "pass"
    assert not result.unconfirmed


def test_a_fault_of_large_scores_is_one_finding_in_any_dtype():
    case = Case((Request(1, 2),), **HEADS, window_left=0, values="level", dtype="bf16")
    group = Group(Finding("b", "output", "", case, cause="finite-mask"), example=1, seconds=0)
    other = Finding("b", "output", "", case.edit(dtype="fp16", sm_scale=0.25), cause="extreme-values")
    assert group.holds(other)
    assert not group.holds(replace(other, case=other.case.edit(window_left=-1)))
    assert not group.holds(replace(other, cause="scale"))


def test_a_window_that_only_the_alibi_kernel_drops_is_named():
    case = Case((Request(2, 32),), **HEADS, window_left=30, alibi=True)
    (result,) = Runner([kernels.AlibiKernelHasNoWindow], "cpu").run(case).results.values()
    assert "by a kernel that ignores the window" in result.finding.message


def test_a_stale_cache_gives_one_finding_whose_saved_case_fails_in_a_new_process(tmp_path):
    name, limits = f"{KERNELS}:KeepsTheFirstScale", Limits(keys=8, queries=2, requests=1)
    with IsolatedRunner([name], "cpu") as runner:
        budget = Budget(8, shrink_seconds=600)
        scope = Scope(["fp16"], [(64, 64)], [16], options=[], heads=[(1, 1)])
        (finding,) = Campaign(runner, budget, 0, scope, limits, only="same-shapes").run().findings
    (path := tmp_path / "saved.toml").write_text(to_toml(finding.case))
    (saved,) = read_cases(path)
    assert saved.total_keys <= 3
    assert Runner([kernels.KeepsTheFirstScale], "cpu").run(saved, explain=False).with_outcome("fail")
