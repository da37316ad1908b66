import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from checksame.backends import Contract
from checksame.problem import Case, Request, Rope, Tokens
from checksame.problem.case import FEATURES
from checksame.reference import Options, attend, expected, merge, rotate
from checksame.reference.blocks import Budget
from checksame.strategies import Limits, cases

EVERYTHING = Contract(head_dims=(8, (12, 8)), groups=(1, 3), **dict.fromkeys(FEATURES, True))
TINY = Limits(keys=24, queries=6, requests=4, elements=2**17)


def turned(x, position, rope):
    """RoPE as a product of complex numbers."""
    if rope is None:
        return x
    dim = rope.dim or x.shape[-1]
    first = torch.arange(dim // 2) * (2 if rope.interleaved else 1)
    second = first + (1 if rope.interleaved else dim // 2)
    angles = torch.tensor(
        [position / rope.scale / rope.base ** (2 * i / dim) for i in range(dim // 2)], dtype=x.dtype
    )
    z = torch.complex(x[..., first], x[..., second]) * torch.exp(1j * angles)
    x = x.clone()
    x[..., first], x[..., second] = z.real, z.imag
    return x


def naive(case, tokens):
    """One query and one key at a time."""
    k = (tokens.k.double() * case.k_scale).repeat_interleave(case.group, 1)
    v = (tokens.v.double() * case.v_scale).repeat_interleave(case.group, 1)
    sink = torch.full((case.q_heads,), -math.inf) if tokens.sinks is None else tokens.sinks
    outs, lses, start = [], [], 0
    for request in case.requests:
        for position in range(request.keys - request.queries, request.keys):
            q = turned(tokens.q[len(outs)].double(), position, case.rope)
            scores = {}
            for j in range(request.keys):
                if not ((case.causal and j > position) or 0 <= case.window_left < position - j):
                    score = (q * turned(k[start + j], j, case.rope)).sum(-1) * case.scale
                    cap = case.logits_soft_cap
                    scores[j] = cap * torch.tanh(score / cap) if cap else score
            lses.append(torch.stack([sink.double(), *scores.values()]).logsumexp(0))
            parts = ((score - lses[-1]).exp()[:, None] * v[start + j] for j, score in scores.items())
            outs.append(sum(parts, torch.zeros(case.q_heads, case.v_dim, dtype=torch.float64)))
        start += request.keys
    return torch.stack(outs), torch.stack(lses)


@given(cases(contract=EVERYTHING, limits=TINY, options_at_once=6), st.sampled_from([2**20, 200]))
def test_equals_a_naive_loop_however_it_is_cut(case, block):
    tokens = Tokens.generate(case)
    truth = attend(tokens, case.qo_lens, case.kv_lens, Options.of(case), budget=Budget(block, block, 4))
    out, lse = naive(case, tokens)
    torch.testing.assert_close(truth.out, out, rtol=1e-8, atol=1e-8)
    torch.testing.assert_close(truth.lse, lse, rtol=1e-10, atol=1e-10)
    assert (truth.out_bound > 0).all()
    assert (truth.lse_bound > 0).all()
    if not case.sinks:
        assert truth.empty_rows.tolist() == lse[:, 0].isneginf().nonzero().flatten().tolist()


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(
    "shape", [{"q_heads": 6, "kv_heads": 2, "head_dim": 64}, {"kind": "mla", "q_heads": 2}]
)
def test_equals_sdpa(causal, shape):
    case = Case((Request(150, 333),), causal=causal, **shape)
    tokens = Tokens.generate(case)
    q, k, v = (x.double().transpose(0, 1) for x in (tokens.q, tokens.k, tokens.v))
    k, v = (x.repeat_interleave(case.group, 0) for x in (k, v))
    mask = torch.ones(150, 333, dtype=torch.bool).tril(333 - 150) if causal else None
    out = scaled_dot_product_attention(q, k, v, mask, scale=case.scale).transpose(0, 1)
    torch.testing.assert_close(expected(case).out, out, rtol=1e-10, atol=1e-12)


def test_merged_parts_equal_one_pass():
    case = Case((Request(4, 50),), causal=False)
    tokens, options = Tokens.generate(case), Options.of(case)
    parts = [
        attend(Tokens(tokens.q, tokens.k[a:b], tokens.v[a:b]), [4], [b - a], options)
        for a, b in ((0, 7), (7, 7), (7, 50))
    ]
    out, lse = merge(torch.stack([part.out for part in parts]), torch.stack([part.lse for part in parts]))
    torch.testing.assert_close((out, lse), (expected(case).out, expected(case).lse))
    out, lse = merge(torch.full((2, 1, 4), math.nan), torch.full((2, 1), -math.inf))
    assert (out.tolist(), lse.tolist()) == ([[0] * 4], [-math.inf])


def test_rope_turns_each_pair_by_its_position():
    x = torch.tensor([1.0, 0.0, 0.0, 0.0, 5.0])
    halves, neighbours = (
        rotate(x, torch.tensor(4), Rope(scale=2, dim=4, interleaved=i)) for i in (False, True)
    )
    assert halves.tolist() == pytest.approx([math.cos(2), 0, math.sin(2), 0, 5])
    assert neighbours.tolist() == pytest.approx([math.cos(2), math.sin(2), 0, 0, 5])


def test_an_fp8_output_is_scaled_and_saturates():
    case = Case((Request(2, 3),))
    out = expected(replace(case, fp8_out=True, out_scale=500.0)).out
    assert torch.equal(out, (expected(case).out * 500).clamp(-448, 448))
    assert out.max() == 448


@pytest.mark.gpu
@given(cases(contract=EVERYTHING, limits=TINY, options_at_once=6), st.sampled_from(["fp32", "low"]))
def test_a_gpu_gives_the_same_truth(case, precision):
    gpu, cpu = (expected(case, Tokens.generate(case, device), precision) for device in ("cuda", "cpu"))
    torch.testing.assert_close((gpu.out.cpu(), gpu.lse.cpu()), (cpu.out, cpu.lse))
    torch.testing.assert_close(gpu.out_bound.cpu(), cpu.out_bound, rtol=1e-3, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        Case((Request(8192, 8192),), q_heads=32, kv_heads=8),
        Case((Request(1, 131072),), q_heads=32, kv_heads=32),
        Case((Request(1, 131072),), q_heads=128, kind="mla"),
    ],
)
def test_long_requests_need_under_4_gb(case):
    tokens = Tokens.generate(case, "cuda")
    torch.cuda.reset_peak_memory_stats()
    inputs = torch.cuda.memory_allocated()
    expected(case, tokens)
    beyond = torch.cuda.max_memory_allocated() - inputs
    print(f"{beyond / 1e9:.2f} GB beyond the inputs")
    assert beyond < 4e9
