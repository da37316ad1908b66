import math

import pytest

from checksame.bench.sample import Sample
from checksame.problem import Case, Request, Rope, Tokens
from checksame.reference import expected


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(
    "options", [{}, {"window_left": 5}, {"rope": Rope()}, {"fp8_cache": True, "sinks": True}]
)
def test_a_sample_accepts_the_whole_reference_and_rejects_a_wrong_row(causal, options):
    requests = (Request(40, 70), Request(0, 90), *[Request(1, 9)] * 9, Request(30, 4), Request(2, 0))
    case = Case(requests, q_heads=4, kv_heads=2, head_dim=64, causal=causal, **options)
    tokens = Tokens.generate(case)
    sample, out = Sample(case, tokens), expected(case, tokens).out
    assert sample.error_share(out, "fp32") < 1e-3

    unsampled = min(set(range(len(out))) - set(sample.rows.tolist()))
    out[39, 3, 7] += 0.1
    assert 1 < sample.error_share(out, "fp32") < math.inf
    out[unsampled, 0, 0] = math.nan
    assert sample.error_share(out, "fp32") == math.inf
