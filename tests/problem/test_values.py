import zlib
from dataclasses import replace
from typing import get_args

import pytest
import torch

from checksame.basics.tensors import bits
from checksame.problem import Case, Request, Tokens
from checksame.problem.case import Values
from checksame.problem.values import WITH_STRENGTH

CASE = Case((Request(3, 40), Request(5, 21), Request(1, 70)), q_heads=4, kv_heads=2, head_dim=64, sinks=True)


def checksum(tokens):
    tensors = (tokens.q, tokens.k, tokens.v, tokens.sinks)
    return zlib.crc32(
        b"".join(bits(x).contiguous().cpu().numpy().tobytes() for x in tensors if x is not None)
    )


def test_saved_cases_keep_their_values():
    """If this changes, saved failures and goldens change with it: raise the case format."""
    assert checksum(Tokens.generate(CASE)) == 0xED49E46B


def test_dropping_a_request_or_a_head_or_moving_pages_changes_no_other_value():
    whole = Tokens.generate(CASE)
    smaller = replace(
        CASE, requests=CASE.requests[1:], q_heads=2, kv_heads=1, page_size=7, page_order="shuffled"
    )
    part = Tokens.generate(smaller)
    assert torch.equal(part.q, whole.q[3:, :2])
    assert torch.equal(part.k, whole.k[40:, :1])
    assert torch.equal(part.v, whole.v[40:, :1])


def test_decode_has_the_query_of_the_last_row_of_prefill():
    prefill, decode = (Tokens.generate(Case((Request(m, 30),))) for m in (9, 1))
    assert torch.equal(prefill.q[-1:], decode.q)


def test_twins_and_prefixes_take_their_owners_values():
    k = Tokens.generate(Case((Request(1, 20), Request(1, 20, id=0), Request(1, 20, prefix=8)))).k.view(
        3, 20, -1
    )
    assert torch.equal(k[1], k[0])
    assert torch.equal(k[2, :8], k[0, :8])
    assert not (k[2, 8:] == k[0, 8:]).all(-1).any()


def test_values_are_standard_normal_and_uncorrelated():
    tokens = Tokens.generate(Case((Request(1, 2048),), q_heads=2))  # several chunks
    k, v = tokens.k.flatten(1).double(), tokens.v.flatten(1).double()
    assert abs(k.mean()) < 0.01
    assert abs(k.std() - 1) < 0.01
    for rows in (torch.cat([k, v], dim=1).T, k[:1000]):  # pairs of channels, and pairs of tokens
        z = torch.corrcoef(rows).fill_diagonal_(0) * rows.shape[1] ** 0.5
        assert z.abs().max() < 6
        assert abs(z.std() - 1) < 0.02


def test_another_seed_or_layer_gives_other_values():
    tokens = Tokens.generate(CASE)
    assert (Tokens.generate(replace(CASE, seed=1)).k == tokens.k).float().mean() < 0.01
    assert (tokens.with_other_queries(CASE).q == tokens.q).float().mean() < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("values", get_args(Values))
def test_a_gpu_generates_the_same_bits(values):
    fp8 = replace(CASE, fp8_cache=True, k_scale=0.3, v_scale=0.037, dtype="bf16")
    for case in (CASE, fp8, Case(CASE.requests, kind="mla")):
        case = replace(case, values=values)
        assert checksum(Tokens.generate(case, "cuda")) == checksum(Tokens.generate(case))


@pytest.mark.parametrize("values", WITH_STRENGTH)
def test_a_weaker_pattern_has_smaller_values(values):
    full, weak = (Tokens.generate(replace(CASE, values=values, strength=s)) for s in (1.0, 0.01))
    part = "v" if values == "offset" else "q"
    assert getattr(weak, part).float().norm() < getattr(full, part).float().norm()
