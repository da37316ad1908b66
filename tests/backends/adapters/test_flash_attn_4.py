from checksame.backends.adapters.flash_attn_4.adapter import FlashAttn4
from checksame.problem import Case, Request


def test_a_flat_mask_past_int32_is_declined_and_not_blamed_on_the_kernel():
    refusal = FlashAttn4.declare().refusal
    assert "2^31" in refusal(Case((Request(2**15, 2**16),), chunk_size=64))
    assert refusal(Case((Request(2**15 - 1, 2**16),), chunk_size=64)) is None
    assert refusal(Case((Request(2**15, 2**16),), window_left=64)) is None
