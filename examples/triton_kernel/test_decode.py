"""Tests of one's own, beside the suite."""

from decode import fixed
from hypothesis import given, settings

import checksame
from checksame.strategies import Limits, cases


def test_a_full_last_page(checksame_batch):
    batch = checksame_batch(requests=[(1, 32), (1, 33)], q_heads=4, kv_heads=2, page_order="shuffled")
    checksame.assert_attention(fixed(batch), batch)


@settings(max_examples=10, deadline=None)
@given(cases(contract=fixed.contract, limits=Limits(keys=100, requests=3)))
def test_short_requests(checksame_check, case):
    checksame_check(fixed, case)
