"""Bare tensors, as a dump gives them: correlated values, and the worst-case bound."""

import math
from dataclasses import replace

import pytest
import torch
from checksame.explain import Evidence, Paging, explain_tensors

from checksame.problem import Tokens
from checksame.reference import Options, attend

OPTIONS = Options(0.125)


def activations(queries, keys, heads=(9, 3), dims=(64, 64), seed=0):
    """Keys and values share a large mean, and key 0 draws attention, as in a language model."""
    generator = torch.Generator().manual_seed(seed)

    def draw(rows, heads, dim):
        return torch.randn(rows, heads, dim, generator=generator) + torch.randn(
            heads, dim, generator=generator
        )

    q, k, v = draw(queries, heads[0], dims[0]), draw(keys, heads[1], dims[0]), draw(keys, heads[1], dims[1])
    k[0] = q.mean(0).view(heads[1], -1, dims[0]).mean(1) / 2
    return Tokens(q.bfloat16(), k.bfloat16(), v.bfloat16())


def result(tokens, options=OPTIONS):
    return attend(tokens, [len(tokens.q)], [len(tokens.k)], options).out.bfloat16()


def explained(tokens, out, options=OPTIONS, **more):
    return explain_tensors(Evidence(tokens, [len(tokens.q)], [len(tokens.k)], options, None, out, **more))


def reading(tokens, keys, only_v=False):
    return replace(tokens, k=tokens.k if only_v else tokens.k[keys], v=tokens.v[keys])


def pages(*order):
    return torch.cat([torch.arange(16) + 16 * page for page in order])


def test_a_right_output_needs_no_explanation():
    tokens = activations(5, 70)
    assert explained(tokens, result(tokens)) is None


@pytest.mark.parametrize(("lost", "said"), [(39, "the newest key"), (17, "key 17 of 40"), (0, "key 0 of 40")])
def test_a_lost_key(lost, said):
    tokens = activations(1, 40)
    found = explained(tokens, result(reading(tokens, torch.arange(40) != lost)))
    assert (found.cause, found.summary) == ("missing-keys", f"leaves out {said}")


@pytest.mark.parametrize("queries", [1, 30])
@pytest.mark.parametrize("factor", [0.9, 1.1, 3.0])
def test_a_scale_is_fitted(queries, factor):
    tokens = activations(queries, 70)
    found = explained(tokens, result(tokens, Options(0.125 * factor)))
    assert found.cause == "scale"
    assert float(found.summary.split()[2].rstrip(",")) == pytest.approx(0.125 * factor, rel=0.01)


@pytest.mark.parametrize(("keys", "warns"), [(2, True), (5, False)])
def test_a_scale_that_had_to_fit_says_so(keys, warns):
    tokens = activations(1, keys)
    tokens = replace(tokens, q=tokens.q[:, :1], k=tokens.k[:, :1], v=tokens.v[:, :1])
    found = explained(tokens, result(tokens, Options(0.125 * 2.3)))
    assert (found.cause, "whatever went wrong" in found.lines[-1]) == ("scale", warns)


def test_mla():
    tokens, options = activations(1, 50, (16, 1), (576, 512)), Options(192**-0.5)
    tokens = replace(tokens, q=tokens.q / 2, v=tokens.k[..., :512])
    found = explained(tokens, result(tokens, Options(576**-0.5)), options)
    assert found.summary == "used scale 0.0417, not 0.0722 (it is 1/sqrt(576))"
    no_rope = replace(tokens, q=tokens.q * (torch.arange(576) < 512))
    assert "q_pe . k_pe" in explained(tokens, result(no_rope, options), options).summary


@pytest.mark.parametrize(
    ("queries", "order", "only_v", "said"),
    [
        (1, (0, 3, 2, 3), False, "reads page 6 in place of page 9"),
        (64, (0, 3, 2, 3), False, "reads page 6 in place of page 9"),
        (64, (0, 2, 1, 3), False, "swaps page 9 and page 2"),
        (64, (1, 0, 2, 3), False, "swaps page 4 and page 9"),
        (1, (0, 2, 1, 3), True, "swaps the V of page 9 and page 2"),
        (3, (0, 0, 2, 3), True, "reads V from page 4 in place of page 9"),
    ],
)
def test_a_wrong_page(queries, order, only_v, said):
    tokens = activations(queries, 64)
    out = result(reading(tokens, pages(*order), only_v))
    found = explained(tokens, out, paging=Paging(16, [[4, 9, 2, 6]]))
    assert (found.cause, found.summary) == ("wrong-page", said)
    assert explained(tokens, out).cause == "wrong-page"


def test_a_slot_past_the_last_key():
    pool = activations(1, 32)
    paging = Paging(16, [[0, 1]], pool.k.view(2, 16, 3, 64), pool.v.view(2, 16, 3, 64))
    found = explained(reading(pool, slice(20)), result(reading(pool, slice(21))), paging=paging)
    assert found.summary == "reads past the last key: slot 4 of page 1"


def test_heads_mapped_round_robin():
    tokens = activations(2, 30)
    heads = torch.arange(9) % 3
    found = explained(tokens, result(replace(tokens, k=tokens.k[:, heads], v=tokens.v[:, heads])))
    assert found.summary == "gives query head h the KV head h % 3, not h // 3"


def test_symptoms():
    tokens = activations(4, 30)
    right = result(tokens)
    for cause, out in (
        ("zeros", right * (torch.arange(64) < 48)),
        ("nan", right.index_fill(0, torch.tensor([2]), math.nan)),
        ("misplaced-output", right[:, [1, 0, *range(2, 9)]]),
        ("output-factor", right * 0.7),
    ):
        assert explained(tokens, out).cause == cause


@pytest.mark.parametrize("size", [1.2, 3, 100])
def test_noise_gets_no_hypothesis(size):
    for seed in range(3):
        tokens = activations(1, 200, seed=seed)
        truth = attend(tokens, [1], [200], OPTIONS)
        noise = torch.rand(truth.out.shape, generator=torch.Generator().manual_seed(seed)) * 2 - 1
        assert explained(tokens, truth.out + noise * size * truth.out_bound).cause == "unexplained"


def test_a_hypothesis_must_reproduce_every_wrong_row():
    tokens = activations(30, 70)
    out = result(tokens, Options(0.2))
    out[11, 7] += 0.3
    assert explained(tokens, out).cause == "unexplained"


@pytest.mark.parametrize(("size", "warned"), [(1.5, True), (10, False)])
def test_a_match_of_a_slight_error_comes_with_a_warning(size, warned):
    tokens = activations(1, 70)
    truth = attend(tokens, [1], [70], OPTIONS)
    found = explained(tokens, truth.out * (1 + size * (truth.out_bound / truth.out.abs()).min()))
    assert found.cause != "unexplained"
    assert ("another small fault could fit too" in found.lines[-1]) == warned
