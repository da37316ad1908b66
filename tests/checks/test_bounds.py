"""The bounds pass kernels that only round, and fail those that lose a key or an option."""

from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import get_args

import pytest
from hypothesis import given, settings

from checksame.backends.loading import load_target
from checksame.problem import Case, Request, Rope
from checksame.problem.case import Values
from checksame.running.runner import Runner
from checksame.strategies import Limits, cases

KERNELS = Path(__file__).with_name("cpu_kernels.py")
Flash = load_target(f"{KERNELS}:Flash")
RIGHT = Runner([f"{KERNELS}:{name}" for name in ("Flash", "ScalesQueries", "Eager")], "cpu")
SHAPE = {"q_heads": 4, "kv_heads": 2, "head_dim": 64}
OPTIONS = {
    "window": {"window_left": 70},
    "soft_cap": {"logits_soft_cap": 5.0},
    "sinks": {"sinks": True},
    "rope": {"rope": Rope(scale=2.5)},
    "fp8_cache": {"fp8_cache": True, "k_scale": 0.3, "v_scale": 2.5},
    "fp8_out": {"fp8_out": True, "out_scale": 20.0},
}


def result_of(kernel, case, **options):
    kernel = f"{KERNELS}:{kernel}" if isinstance(kernel, str) else kernel
    (result,) = Runner([kernel], "cpu", **options).run(case, explain=False).results.values()
    return result


def assert_right_kernels_pass(case):
    flash, *lower = RIGHT.run(case).results.values()
    for result in (flash, *lower):
        assert result.outcome == "pass", result.finding
    assert not flash.lower_precision


@settings(max_examples=40)
@given(
    cases(contract=Flash.contract, limits=Limits(flops=4e7, requests=20, elements=2**19), options_at_once=4)
)
def test_right_kernels_pass_drawn_cases(case):
    assert_right_kernels_pass(case)


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("option", OPTIONS)
def test_right_kernels_pass_each_option_on_every_pattern(dtype, option):
    requests = (Request(3, 700), Request(9, 9))
    for seed, values in enumerate(get_args(Values)):
        case = Case(
            requests, dtype=dtype, values=values, seed=seed, splits=seed % 3, **SHAPE, **OPTIONS[option]
        )
        assert_right_kernels_pass(case)


@pytest.mark.parametrize("options", [{"values": "sharp"}, {"values": "offset"}, {"rope": Rope()}])
def test_right_kernels_pass_long_rows(options):
    assert_right_kernels_pass(Case((Request(1, 40000),), q_heads=1, head_dim=64, splits=7, **options))


def test_rounding_after_rope_may_lift_a_key_from_far_below_huge_scores():
    """Scores near -1e5 are off by hundreds in bf16, so a key of weight 1e-48 takes half of the row."""
    values = {"dtype": "bf16", "values": "level", "seed": 25, "rope": Rope(), "window_left": 277}
    assert_right_kernels_pass(Case((Request(1, 1014, id=2),), q_heads=1, head_dim=64, **values))


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("kernel", ["DropsLastKey", "DropsKey100", "EagerDropsKey100"])
def test_one_lost_key_of_4023_fails(kernel, dtype):
    """Among few heads a random key may weigh too little to show in bf16; under a flat softmax it cannot."""
    for seed, (q_heads, values) in enumerate([(32, "normal"), (32, "normal"), (8, "flat")]):
        case = Case((Request(1, 4023),), q_heads=q_heads, kv_heads=1, dtype=dtype, values=values, seed=seed)
        assert result_of(kernel, case).outcome == "fail"


@pytest.mark.parametrize("option", ["soft_cap", "sinks", "rope", "fp8_cache", "fp8_out"])
def test_no_option_widens_the_bound_past_a_lost_key(option):
    case = Case((Request(2, 300),), dtype="bf16", **SHAPE, **OPTIONS[option])
    assert result_of("DropsKey100", case).finding.check == "output"


def test_mla_fails_for_a_lost_key_and_the_census_at_any_length():
    assert result_of("DropsLastKey", Case((Request(1, 4023),), kind="mla", dtype="bf16")).outcome == "fail"
    census = Case((Request(1, 70000),), q_heads=1, head_dim=64, dtype="bf16", values="census")
    assert result_of("DropsLastKey", census).finding.check == "output"


@pytest.mark.parametrize(
    ("option", "mistake"),
    [
        ("window", {"window_left": 71}),
        ("window", {"causal": False}),
        ("window", {"sm_scale": 0.125 * 1.02}),
        ("soft_cap", {"logits_soft_cap": 0.0}),
        ("sinks", {"sinks": None}),
        ("rope", {"rope": Rope()}),
        ("rope", {"rope": Rope(scale=2.5, interleaved=True)}),
        ("fp8_cache", {"k_scale": 0.31}),
        ("fp8_cache", {"v_scale": 2.52}),
        ("fp8_out", {"out_scale": 21.0}),
    ],
)
def test_a_mistaken_argument_fails(option, mistake):
    class Mistaken(Flash):
        def run(self, batch):
            batch = copy(batch)
            vars(batch).update(mistake)
            return super().run(batch)

    assert result_of(Mistaken, Case((Request(5, 300),), **SHAPE, **OPTIONS[option])).finding.check == "output"


def test_lower_precision_is_reported_and_fails_only_when_strict_and_undeclared():
    case = Case((Request(20, 200),), values="sharp", **SHAPE)
    result = result_of("Eager", case)
    assert (result.outcome, result.lower_precision) == ("pass", True)
    assert 'precision="low"' in result_of("Eager", case, strict=True).finding.message

    declared = load_target(f"{KERNELS}:Eager")()
    declared.contract = replace(declared.contract, precision="low")
    result = result_of(declared, case, strict=True)
    assert (result.outcome, result.lower_precision) == ("pass", False)


def test_lower_precision_does_not_hide_a_lost_key():
    finding = result_of("EagerDropsKey100", Case((Request(4, 2000),), values="sharp", **SHAPE)).finding
    assert finding.case.values == "flat"
