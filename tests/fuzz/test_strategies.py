import random
from dataclasses import replace
from itertools import combinations, islice
from pathlib import Path
from typing import get_args

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from hypothesis.stateful import run_state_machine_as_test

from checksame.backends import Contract
from checksame.fuzz import Scope
from checksame.fuzz.cases import draw_case, draw_extreme
from checksame.fuzz.draw.extremes import axes
from checksame.fuzz.reach import EDGES, edges
from checksame.fuzz.stream import Rounds, Source, stream
from checksame.problem import Case, Request
from checksame.problem.case import FEATURES, OPTIONS, Values
from checksame.problem.case_file import from_table, to_table
from checksame.problem.size import flops, memory_needed
from checksame.running.runner import Runner
from checksame.strategies import Limits, Space, cases, server_machine

EVERYTHING = Contract(head_dims=(64, (192, 128)), **dict.fromkeys(FEATURES, True))
CONTRACTS = [
    Contract(),
    EVERYTHING,
    Contract(prefill=False, causal=False, strided=False, nan_slots=False, groups=[2], dtypes=["bf16"]),
    Contract(equal_queries=True, tree=True, window=True),
    Contract(paged=False, mla=True, page_sizes=[64], strided=False),
    Contract(nhd=False, hnd=True, page_multiple=256, no_keys=True),
    Scope(dtypes=["fp16"], head_dims=[(64, 64)], options=["rope"], without=["mla"]).narrow(EVERYTHING),
]


@pytest.mark.parametrize("contract", CONTRACTS)
@settings(max_examples=25)
@given(data=st.data())
def test_cases_keep_to_the_contract_and_the_limits(contract, data):
    limits = Limits.on(data.draw(st.sampled_from(["cpu", "cuda"])))
    case = data.draw(cases(contract=contract, limits=limits))
    assert contract.refusal(case) is None
    assert flops(case) <= limits.flops
    assert len(case.requests) <= limits.requests
    assert max(case.kv_lens) <= limits.keys


@pytest.mark.parametrize("contract", CONTRACTS)
def test_a_campaigns_cases_keep_to_the_contract_and_survive_a_file(contract):
    for case in islice(stream([Source(Space(contract), stateful=True, graphs=True)], seed=0), 60):
        assert contract.refusal(case) is None
        assert from_table(to_table(case)) == case


def drawn_for_a_gpu(contract, examples):
    source = Source(Space(contract, Limits.on("cuda", 79 << 30)), stateful=True, graphs=True)
    return list(islice(stream([source], seed=0), examples))


def test_a_campaign_reaches_every_feature_edge_and_pattern():
    drawn = drawn_for_a_gpu(EVERYTHING, 1300)
    assert {name for case in drawn for name in case.features} == set(FEATURES)
    assert {name for case in drawn for name in edges(case)} == set(EDGES)
    assert {case.values for case in drawn} == set(get_args(Values))


@pytest.mark.parametrize("seed", range(3))
def test_a_short_campaign_on_a_cpu_goes_to_the_end_of_every_axis(seed):
    source = Source(Space(Contract(window=True)), stateful=False, graphs=False)
    drawn = list(islice(stream([source], seed), 130))
    assert max(len(case.requests) for case in drawn) > 256
    assert max(max(case.kv_lens) // case.page_size for case in drawn) > 1024
    assert max(case.q_heads for case in drawn) >= 28
    assert {256, 257, 512, 513} <= {keys for case in drawn for keys in case.kv_lens}
    windowed = [case for case in drawn if "window" in case.features and max(case.qo_lens) > 256]
    assert {case.causal for case in windowed} == {True, False}


@pytest.mark.parametrize("contract", CONTRACTS)
@pytest.mark.parametrize(
    "limits", [Limits(), Limits(keys=1, queries=1, requests=1), Limits(keys=9, queries=4)]
)
def test_extreme_cases_keep_to_the_contract_and_the_limits(contract, limits):
    dice = random.Random(0)
    for axis in axes(contract) * 3:
        case = draw_extreme(dice.randint, Space(contract, limits), axis)
        assert contract.refusal(case) is None
        assert flops(case) <= limits.flops
        assert len(case.requests) <= limits.requests
        assert max(case.kv_lens) <= limits.keys


def test_a_short_campaign_has_every_pair_of_options():
    drawn = drawn_for_a_gpu(EVERYTHING, 80)
    assert {case.features.intersection(OPTIONS) for case in drawn} >= set(
        map(frozenset, combinations(OPTIONS, 2))
    )


@pytest.mark.parametrize("seed", range(3))
def test_a_few_costly_specialisations_have_every_feature_and_an_odd_group(seed):
    options = {"window", "window_right", "spans", "sinks", "soft_cap", "fp8_cache"}
    source = Source(Space(Contract(**dict.fromkeys(options, True))), stateful=False, graphs=False)
    rounds = Rounds([source], seed)
    dealt = [rounds.new(costly=True)[1].specialisation for _ in range(8)]
    features = [{feature.name for feature in each.features} for each in dealt]
    assert set().union(*features) == options
    assert {"window", "window_right"} in features
    assert {"window", "spans"} in features
    assert any((group := each.keys["q_heads"] // each.keys["kv_heads"]) & (group - 1) for each in dealt)


def test_the_first_layouts_of_a_costly_specialisation_try_what_its_features_need():
    space = Space(Contract(window=True, dtypes="bf16"), fixed={"window_left": [30]})
    telling = 0
    for seed in range(5):
        rounds = Rounds([source := Source(space, stateful=False, graphs=False)], seed)
        specialisation = rounds.new(costly=True)[1].specialisation
        plans = (rounds.further(source, specialisation) for _ in range(4))
        drawn = [case for plan in plans for case in rounds.chosen(source, plan, plan.draw())]
        assert len({case.values for case in drawn}) >= 4
        telling += any(case.values == "level" and max(case.kv_lens) > 31 for case in drawn)
    assert telling >= 4


def test_layouts_keep_away_from_a_found_fault_where_some_can():
    source = Source(Space(Contract()), stateful=False, graphs=False, triggers={frozenset({"nan_slots"})})
    clean, dirty = (Case((Request(1, 9),), unused=unused) for unused in ("zeros", "nan"))
    assert source.least_known([dirty, clean, replace(clean, checks=("poison",))]) == [clean]
    assert source.least_known([dirty]) == [dirty]


def test_high_pages_are_drawn_only_where_memory_allows():
    dice, space = random.Random(0), Space(Contract(), Limits.on("cuda", 16 << 30))
    assert max(memory_needed(draw_case(dice.randint, space)) for _ in range(1000)) < 4 << 30


def test_the_state_machine_finds_a_stale_graph_and_passes_a_right_one():
    def machine(name):
        runner = Runner([f"{Path(__file__).parents[1]}/checks/faulty_kernels.py:{name}"], "cpu")

        def check(case):
            for result in runner.run(case, explain=False).with_outcome("fail"):
                raise AssertionError(result.finding.message)

        return server_machine(check, Space(limits=Limits(keys=40, queries=8)))

    brief = settings(max_examples=30, stateful_step_count=12, phases=[Phase.generate])
    run_state_machine_as_test(machine("Graphs"), settings=settings(brief, max_examples=10))
    with pytest.raises(AssertionError, match="a replay"):
        run_state_machine_as_test(machine("KeepsTheCapturedBatchSize"), settings=brief)
