"""The attention kernels against the float64 reference."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings

import checksame_kernels as ck
from checksame import strategies
from checksame.backends.adapters.own_kernels import OwnKernels
from checksame.fuzz.limits import Scope
from checksame.problem import Batch, Case, Request, Rope
from checksame.running.runner import Runner


def case(name, *requests, **fields):
    defaults = {"page_order": "shuffled", "unused": "nan", "dtype": "bf16"}
    if fields.get("kind") != "mla":
        defaults |= {"q_heads": 4, "kv_heads": 2}
    return Case(tuple(Request(*lengths) for lengths in requests), name=name, **{**defaults, **fields})


DECODE = ((1, 200), (0, 5), (2, 0), (3, 129), (1, 64))
PREFILL = ((70, 140), (33, 33), (1, 65), (40, 7), (2, 0))
FP8 = {"fp8_query": True, "fp8_cache": True, "q_scale": 1.9, "k_scale": 0.7}
CASES = [
    case("decode", *DECODE),
    case("decode-split", *DECODE, splits=3, page_size=1, layout="HND", pools=1),
    case("decode-many-splits", (1, 2500), splits=40, kv_heads=1),
    case("prefill-group-7", *PREFILL, q_heads=7, kv_heads=1, page_size=3, q_layout="fused"),
    case("prefill-split", *PREFILL, splits=2, page_padding=16, q_layout="padded", values="sharp"),
    case("window", (40, 300), (1, 99), (2, 44), window_left=3, page_size=128),
    case("window-ahead", (70, 300), window_left=37, causal=False, splits=2, page_size=24),
    case("soft-cap-and-sinks", *PREFILL, logits_soft_cap=3.0, sinks=True, splits=2),
    case("fp8-out", *DECODE, fp8_out=True, out_scale=300.0),
    case("pointers", *PREFILL, pointers=True, layout="HND", layers=3, layer=1),
    case("dim-64", *PREFILL, head_dim=64, dtype="fp16", values="shifted"),
    case("dim-192", *PREFILL, head_dim=192),
    case("dim-256", *PREFILL, head_dim=256),
    case("dim-192-128", *PREFILL, head_dim=192, v_head_dim=128),
    case(
        "fp8-cache-and-rope",
        *DECODE,
        head_dim=64,
        fp8_cache=True,
        k_scale=0.3,
        v_scale=0.7,
        rope=Rope(dim=48),
    ),
    case("fp8-cache", *DECODE, fp8_cache=True, k_scale=0.3, v_scale=0.7, splits=2),
    case("fp8-cache-dim-192", (1, 300), (2, 70), head_dim=192, fp8_cache=True, dtype="fp16"),
    case("fp8-prefill", *PREFILL, (3, 600), fp8_cache=True, fp8_out=True, out_scale=300.0, window_left=500),
    case("rope", *PREFILL, (3, 600), rope=Rope(), page_size=5),
    case("fp8-and-rope-dim-256", *PREFILL, head_dim=256, fp8_cache=True, rope=Rope(), window_left=50),
    case("rope-interleaved", *DECODE, rope=Rope(base=5e5, scale=4, dim=72, interleaved=True), splits=2),
    case("rope-odd-pairs", *DECODE, rope=Rope(dim=42)),
    case("rope-in-two-stages", *PREFILL, head_dim=192, v_head_dim=128, fp8_cache=True, rope=Rope()),
    case("fp8-query", *PREFILL, (3, 600), **FP8, v_scale=0.3, values="sharp", window_left=500, splits=2),
    case("fp8-query-long-sum", (2, 6000), **FP8, kv_heads=1, values="offset", splits=1),
    case("fp8-query-dim-192", *PREFILL, **FP8, head_dim=192, page_size=3, dtype="fp16"),
    case("fp8-query-dim-256", (40, 300), (3, 140), **FP8, head_dim=256, splits=1),
    case("mla-fp8-query", *DECODE, **FP8, kind="mla", q_heads=40, values="sharp", splits=2),
    case("mla-fp8-query-long-sum", (1, 3000), **FP8, kind="mla", q_heads=2, values="offset", splits=1),
    case("mla-5-heads", *DECODE, kind="mla", q_heads=5, splits=2, page_size=8),
    case("mla-96-heads", (2, 70), (1, 0), kind="mla", q_heads=96, page_size=7, pools=2),
    case("mla-96-heads-in-boxes", (2, 70), (1, 0), kind="mla", q_heads=96, page_size=24, causal=False),
    case("mla-128-heads", (2, 130), (1, 64), kind="mla", q_heads=128, page_size=64, splits=2),
]


def assert_passes(runner, checked, allowed=("pass",)):
    for result in runner.run(checked).results.values():
        assert result.outcome in allowed, result.finding.message if result.finding else result.reason


def run_once(kernels, checked, device):
    batch = Batch(checked, device)
    kernels.plan(batch)
    return kernels.run(batch)


@pytest.mark.parametrize("checked", CASES, ids=lambda each: each.name)
def test_output_and_lse_are_within_the_bounds(device, family, checked):
    assert_passes(Runner([f"checksame-{family}"], str(device)), checked)


# Specialisations that the cases above have built already.
DRAWN = Scope(dtypes=["bf16"], head_dims=[(128, 128)], options=["window", "soft_cap", "sinks", "fp8_out"])


@settings(max_examples=40)
@given(
    drawn=strategies.cases(
        contract=DRAWN.narrow(OwnKernels.declare()), limits=strategies.Limits(keys=600, flops=2e7)
    )
)
def test_drawn_layouts_are_within_the_bounds(drawn):
    drawn = replace(drawn, checks=())
    assert_passes(Runner(["checksame"]), drawn)
    assert_passes(Runner(["checksame-sm90"], "cpu"), drawn, allowed=("pass", "unsupported"))


@pytest.mark.parametrize("kind", ["paged", "mla"])
def test_twins_on_other_pages_get_the_same_bits_where_the_planner_splits(device, family, kind):
    twins = case("twins", *[(1, 3000, 0)] * 3, kind=kind, q_heads=16, kv_heads=1)
    kernels = OwnKernels(device, family)
    out, lse = run_once(kernels, twins, device)
    assert getattr(kernels, f"_{kind}")._plan.schedule.workspace_bytes, "nothing was split"
    assert (out == out[0]).all()
    assert (lse == lse[0]).all()


@pytest.mark.parametrize("kind", ["paged", "mla"])
def test_batch_invariant_bits_do_not_depend_on_batch_mates(device, family, kind):
    alone = case("alone", (1, 2300), kind=kind, q_heads=16, kv_heads=1)
    batched = replace(alone, requests=(*alone.requests, Request(40, 50), *[Request(1, 300)] * 4))
    kernels = OwnKernels(device, family, batch_invariant=True)
    for single, whole in zip(*(run_once(kernels, each, device) for each in (alone, batched)), strict=True):
        assert torch.equal(single, whole[:1])


def test_a_negative_scale_equals_negated_queries(device, table_of):
    q, cache = (
        torch.randn(40, 2, 128).bfloat16().to(device),
        torch.randn(5, 2, 16, 1, 128).bfloat16().to(device),
    )
    attention = ck.PagedAttention(device)

    def output(queries, scale):
        shape = {"q_heads": 2, "kv_heads": 1, "qk_dim": 128, "dtype": q.dtype}
        attention.plan(table_of((40, 70)), **shape, sm_scale=scale)
        return attention.run(queries, cache)[0]

    torch.testing.assert_close(output(q, -0.1), output(-q, 0.1), atol=2**-7, rtol=2**-7)


def test_huge_logits_pick_the_top_key(device, family, table_of):
    generator = torch.Generator().manual_seed(0)
    q, cache = (
        torch.randn(shape, generator=generator).bfloat16() for shape in ((20, 1, 128), (5, 2, 16, 1, 128))
    )
    k, v = cache.transpose(0, 1).reshape(2, 80, 128)
    attention = ck.PagedAttention(device)
    shape = {"q_heads": 1, "kv_heads": 1, "qk_dim": 128, "dtype": q.dtype}
    attention.plan(table_of((20, 80)), **shape, causal=False, sm_scale=1e12, kernel=family)
    out = attention.run(q.to(device), cache.to(device))[0].cpu()
    assert torch.equal(out[:, 0], v[(q[:, 0].double() @ k.double().T).argmax(1)])


def test_pages_past_two_to_the_32_bytes(device, table_of):
    q, cache = (
        torch.randn(1, 1, 128).bfloat16().to(device),
        torch.randn(2, 2, 16, 1, 128).bfloat16().to(device),
    )
    far = 2**32 // cache[0].nbytes + 1
    pool = torch.empty(far + 2, *cache.shape[1:], dtype=q.dtype, device=device)  # only two pages are touched
    pool[far:] = cache
    attention, outputs = ck.PagedAttention(device), []
    for first_page, pages in ((0, cache), (far, pool)):
        attention.plan(
            table_of((1, 20), first_page=first_page), q_heads=1, kv_heads=1, qk_dim=128, dtype=q.dtype
        )
        outputs.append(attention.run(q, pages)[0])
    assert torch.equal(*outputs)


def test_mla_takes_expanded_inputs(device, family, table_of):
    shapes = (
        ((1, 4, 512), (3, 4, 512)),
        ((3, 1, 64), (3, 4, 64)),
        ((1, 16, 512), (4, 16, 512)),
        ((4, 1, 64), (4, 16, 64)),
    )
    expanded = [torch.randn(small, device=device).bfloat16().expand(whole) for small, whole in shapes]
    attention = ck.MlaAttention(device)
    attention.plan(table_of((3, 60)), heads=4, dtype=torch.bfloat16, sm_scale=0.1, kernel=family)
    assert torch.equal(attention.run(*expanded)[0], attention.run(*(x.contiguous() for x in expanded))[0])


@pytest.mark.parametrize("dtype", [torch.float16, torch.float8_e4m3fn])
def test_logits_that_climb_in_some_rows_leave_the_bits_of_the_others(device, family, table_of, dtype):
    """The Hopper kernels keep a row's softmax offset until its weights grow too large for their type."""
    q, k, v = torch.randn(3, 640, 1, 128, generator=torch.Generator().manual_seed(0))
    q, k[..., 0] = q[:16] / 8, torch.arange(640)[:, None] // 128
    q[..., 0] = 0
    attention = ck.PagedAttention(device)
    options = {"q_dtype": dtype, "kv_dtype": dtype, "causal": False, "splits": 1, "kernel": family}
    attention.plan(
        table_of((16, 640)), q_heads=1, kv_heads=1, qk_dim=128, dtype=torch.float16, sm_scale=1.0, **options
    )
    pools = [each.view(40, 16, 1, 128).to(device, dtype) for each in (k, v)]
    calm, _ = attention.run(q.to(device, dtype), *pools)
    # What a logit gains with every 128 keys. e^96 overflows fp32, but is too much for the products of fp8.
    q[:6, 0, 0] = torch.tensor([0.5, 2, 4, 8, 16, 96 if dtype == torch.float16 else 24])
    out, lse = attention.run(q.to(device, dtype), *pools)

    q, k, v = (each[:, 0].to(dtype).double() for each in (q, k, v))
    logits, rounding = q @ k.T, torch.finfo(dtype).eps
    bound = rounding * (logits.softmax(-1) @ v.abs())
    assert ((out[:, 0].cpu() - logits.softmax(-1) @ v).abs() / bound).max() <= 1
    torch.testing.assert_close(lse[:, 0].cpu().double(), logits.logsumexp(-1), atol=rounding, rtol=2**-12)
    assert torch.equal(out[6:], calm[6:])
