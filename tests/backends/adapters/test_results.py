"""Each adapter that can run here, against the reference. On a CPU that is ours, torch and Triton."""

import math
from functools import cache

import pytest
import torch

from checksame.backends import Unsupported
from checksame.backends.adapters import BUILT_IN
from checksame.backends.loading import load_target
from checksame.backends.registry import choose_device, load_all
from checksame.basics.tensors import bits
from checksame.problem import Batch, Case, Request, Rope, Tokens
from checksame.reference import expected
from checksame.running.runner import Runner

DECODE, PREFILL = [(1, 300), (1, 1)], [(17, 17), (3, 70)]
MLA = {"kind": "mla", "q_heads": 16, "page_size": 64, "dtype": "bf16"}
FP8 = {"fp8_query": True, "q_scale": 0.7, "fp8_cache": True, "k_scale": 0.3}
OPTIONS = {
    "plain": {"unused": "nan"},
    "views": {
        "layout": "HND",
        "pools": 1,
        "q_layout": "fused",
        "sm_scale": 0.2,
        "causal": False,
        "splits": 3,
    },
    "window": {"window_left": 20, "dtype": "bf16", "page_size": 5},
    "soft-cap": {"logits_soft_cap": 2.0},
    "sinks": {"sinks": True},
    "two-sided-window": {"causal": False, "window_left": 9, "window_right": 2},
    "spans": {"spans": (((2, 9),), ((0, 0),)), "window_left": 4},
    "alibi": {"alibi": True, "dtype": "bf16"},
    "rope": {"rope": Rope(base=500.0, scale=2.0)},
    "fp8-cache": {"fp8_cache": True, "k_scale": 0.3, "v_scale": 0.7},
    "fp8-out": {"fp8_out": True, "out_scale": 3.0},
    "pointers": {"pointers": True, "layout": "HND", "layers": 2, "layer": 1},
    "192-128": {"head_dim": 192, "v_head_dim": 128, "q_heads": 34},
}


def case_of(name, lengths, **fields):
    heads = {} if "kind" in fields else {"q_heads": 4, "kv_heads": 2}
    return Case(tuple(Request(*pair) for pair in lengths), name, page_order="shuffled", **heads | fields)


CASES = [
    *(case_of(f"decode-{name}", DECODE, **fields) for name, fields in OPTIONS.items()),
    *(case_of(f"prefill-{name}", PREFILL, **fields) for name, fields in OPTIONS.items()),
    case_of("prefill-large-pages", PREFILL, page_size=256),
    case_of("draft-tree", [(4, 70), (4, 4)], tree=(-1, 0, 0, 1)),
    case_of("decode-no-keys", [(1, 0), (1, 9)]),
    case_of("prefill-empty-rows", [(9, 4), (0, 5), (2, 0)]),
    case_of("mla-decode", DECODE, **MLA),
    case_of("mla-two-queries", [(2, 70), (2, 3)], q_layout="padded", sm_scale=0.05, **MLA),
    case_of("decode-fp8-query", DECODE, dtype="bf16", **FP8),
    case_of("prefill-nvfp4", PREFILL, dtype="bf16", cache_format="nvfp4", k_scale=0.3),
    case_of("mla-fp8-query", DECODE, **MLA, **FP8),
    case_of("mla-top-k", PREFILL, top_k=20, topk_lists="holes", **MLA),
    case_of("mla-top-k-packed", DECODE, top_k=100, cache_format="fp8_ds_mla", **MLA),
    case_of("mla-two-pools", [(1, 0), (1, 65)], pools=2, **MLA),
]
ON_A_CPU = ("torch", "triton", "checksame")
# The emulated kernels have tests of their own; each further variant would cost a compilation here.
EMULATED = ("decode-plain", "decode-views", "decode-sinks", "decode-fp8-out", "decode-pointers", "mla-decode")


def declared_cases(name):
    declared = load_target(BUILT_IN[name].target).declare(**BUILT_IN[name].options)
    return [case for case in CASES if not declared.refusal(case)]


def cases_on(device, name):
    return [c for c in declared_cases(name) if (device, name) != ("cpu", "checksame") or c.name in EMULATED]


def on_each_device():
    on_a_gpu = [name for name, entry in BUILT_IN.items() if entry.default]
    return [
        *(pytest.param("cpu", name) for name in ON_A_CPU),
        *(pytest.param("cuda", name, marks=pytest.mark.gpu) for name in on_a_gpu),
    ]


def each_case():
    return [
        pytest.param(*where.values, case, id="-".join([*where.values, case.name]), marks=where.marks)
        for where in on_each_device()
        for case in cases_on(*where.values)
    ]


@cache
def roster_of(device, name):
    return load_all({name: BUILT_IN[name]}, choose_device(device))


def backend_on(device, name):
    roster = roster_of(device, name)
    if not roster.backends:
        pytest.skip(roster.unavailable[name])
    return roster.backends[0]


@cache
def attempt(backend, case):
    """Return the tokens, the batch and the result; or, as a string, why the backend declined."""
    if reason := backend.contract.refusal(case):
        return reason
    tokens = Tokens.generate(case, backend.device)
    # A writer of a packed format may choose other scales, so its bytes cannot be compared.
    appends = (
        backend.has("append") and not case.cache_format and "more_queries_than_keys" not in case.features
    )
    batch = Batch(case, tokens=tokens, appended=not appends)
    try:
        if appends:
            backend.append(batch)
        backend.plan(batch)
        return tokens, batch, backend.run(batch)
    except Unsupported as reason:
        return str(reason)


@pytest.mark.parametrize("name", BUILT_IN)
def test_an_adapter_declares_some_of_these_cases(name):
    assert declared_cases(name)


@pytest.mark.parametrize(("device", "name"), on_each_device())
def test_an_adapter_serves_most_of_what_it_declares(device, name):
    """The test below skips a declined case, so alone it would pass an adapter that declines everything."""
    backend, cases = backend_on(device, name), cases_on(device, name)
    declined = {case.name: why for case in cases if isinstance(why := attempt(backend, case), str)}
    assert len(declined) < len(cases) / 2, declined


@pytest.mark.parametrize(("device", "name", "case"), each_case())
def test_an_adapter_gives_the_reference_in_the_form_that_it_declares(device, name, case):
    backend = backend_on(device, name)
    if isinstance(outcome := attempt(backend, case), str):
        pytest.skip(outcome)
    (tokens, batch, result), contract = outcome, backend.contract

    for stored, whole in zip(batch.cache_memory(), Batch(case, tokens=tokens).cache_memory(), strict=True):
        assert torch.equal(bits(stored), bits(whole))
    truth = expected(case, tokens, precision=contract.precision_for(case))
    assert ((result.out.float() - truth.out).abs() / truth.out_bound).max() <= 1
    if result.lse is not None:
        lse, seen = result.lse * (math.log(2) if contract.lse_base == "2" else 1), truth.lse.isfinite()
        assert ((lse - truth.lse).abs() / truth.lse_bound)[seen].max() <= 1
        assert contract.empty_lse is None or (lse[~seen] == contract.empty_lse).all()


@pytest.mark.gpu
def test_flashinfer_is_not_accused_where_it_refuses_to_merge_dim_192():
    case = Case((Request(1, 129),), q_heads=1, head_dim=192)
    backend_on("cuda", "flashinfer-fa2")
    assert not Runner(["flashinfer-fa2"], "cuda").run(case).with_outcome("fail")
