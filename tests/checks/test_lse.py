import pytest
import torch

import checksame
from checksame.problem import Case, Request
from checksame.running.runner import Runner

CASE = Case(
    (Request(1, 32),), kind="mla", q_heads=64, dtype="bf16", page_size=32, sm_scale=1.0, values="shifted"
)


def truncating(lse_factor):
    """As a tensor core, from the last channels on: each product of 16 rounds the score towards 0."""

    @checksame.backend(mla=True)
    def attend(batch):
        q, k = torch.cat([batch.q_nope, batch.q_pe], -1)[0], torch.cat([batch.ckv, batch.k_pe], -1)
        k = k[batch.kv_indices[0]]
        scores = torch.zeros(len(q), len(k), dtype=torch.float64)
        for part in reversed(torch.arange(576).split(16)):
            scores += q[:, part].double() @ k[:, part].double().T
            scores = (scores.view(torch.int64) & -(1 << 29)).view(torch.float64)
        out = scores.softmax(-1) @ k[:, :512].double()
        return out[None].to(q.dtype), (scores.logsumexp(-1) * lse_factor)[None].float()

    return attend


def strictly(kernel):
    (result,) = Runner([kernel], "cpu", strict=True).run(CASE).results.values()
    return result


def test_truncated_scores_are_within_the_bound():
    result = strictly(truncating(1))
    assert (result.outcome, result.unconfirmed) == ("pass", False)
    assert result.measures["lse"].share > 0.3


@pytest.mark.parametrize("factor", [1 - 2**-16, 1 + 2**-16])
def test_a_little_more_is_not_and_is_no_other_base(factor):
    finding = strictly(truncating(factor)).finding
    assert finding.check == "lse"
    assert "base 2" not in finding.message
