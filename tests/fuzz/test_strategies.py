import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from checksame.backends import Contract
from checksame.fuzz import Scope
from checksame.problem.case import FEATURES
from checksame.problem.placement import place
from checksame.problem.size import flops
from checksame.strategies import Limits, cases

EVERYTHING = Contract(head_dims=(64, (192, 128)), **dict.fromkeys(FEATURES, True))
CONTRACTS = [
    Contract(),
    EVERYTHING,
    Contract(prefill=False, causal=False, strided=False, nan_slots=False, groups=[2], dtypes=["bf16"]),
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


def test_cases_reach_every_feature_and_kind_of_layout():
    reached = set()

    @settings(max_examples=400)
    @given(cases(contract=EVERYTHING))
    def collect(case):
        pages, size = place(case).kv_indices.tolist(), case.page_size
        kinds = {
            "shared pages": len(set(pages)) < len(pages),
            "shuffled": pages not in (sorted(pages), sorted(pages, reverse=True)),
            "gaps": case.page_gap > 0,
            "full last page": any(n > size > 4 and n % size == 0 for n in case.kv_lens),
            "one past a page": any(n > size > 4 and n % size == 1 for n in case.kv_lens),
            "long": max(case.kv_lens) > 1024,
            "crowd": len(case.requests) > 20,
        }
        reached.update(case.features, (name for name, there in kinds.items() if there))

    collect()
    layouts = {"shared pages", "shuffled", "gaps", "full last page", "one past a page", "long", "crowd"}
    assert reached == {*FEATURES, *layouts}
