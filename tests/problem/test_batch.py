import pytest
import torch
from hypothesis import given

from checksame.backends import Contract
from checksame.basics.tensors import bits
from checksame.problem import Batch, Case, Request, Tokens
from checksame.problem.case import FEATURES
from checksame.strategies import Limits, cases

EVERYTHING = Contract(head_dims=(16, (24, 16)), **dict.fromkeys(FEATURES, True))
SMALL = Limits(keys=100, queries=20, requests=12, page_size=32, elements=2**17)


def page_of(batch, index):
    """K and V of one page, [page_size, kv_heads, dim], through the public attributes alone."""
    if batch.case.kind == "mla":
        return torch.cat([batch.ckv[index], batch.k_pe[index]], dim=-1)[:, None], batch.ckv[index][:, None]
    k, v = batch.pages[index][batch.layer] if batch.pages else (batch.k_cache[index], batch.v_cache[index])
    return (k.transpose(0, 1), v.transpose(0, 1)) if batch.layout == "HND" else (k, v)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@given(case=cases(contract=EVERYTHING, limits=SMALL))
def test_walking_the_page_table_gives_the_logical_tokens(device, case):
    tokens = Tokens.generate(case, device)
    batch = Batch(case, tokens=tokens)
    indptr, indices, start = batch.kv_indptr.tolist(), batch.kv_indices.tolist(), 0
    for i, last in enumerate(batch.kv_last_page_len.tolist()):
        pages = indices[indptr[i] : indptr[i + 1]]
        assert batch.block_table[i, : len(pages)].tolist() == pages
        assert max(0, len(pages) - 1) * case.page_size + last == case.kv_lens[i] == batch.kv_lens[i]
        for number, page in enumerate(pages):
            used = last if number == len(pages) - 1 else case.page_size
            assert used > 0
            for stored, logical in zip(page_of(batch, page), (tokens.k, tokens.v), strict=True):
                assert torch.equal(bits(stored[:used]), bits(logical[start : start + used]))
            start += used
    assert start == case.total_keys
    assert torch.equal(batch.q, tokens.q)
    for read, logical in zip(batch.unpaged(), (tokens.k, tokens.v), strict=True):
        assert torch.equal(bits(read), bits(logical))


def test_flow_1_has_its_pool_and_a_full_last_page_is_not_0():
    batch = Batch(Case((Request(33, 33), Request(1, 32)), q_heads=64, kv_heads=16, pools=1, first_page=122))
    assert batch.kv_cache.shape == (128, 2, 16, 16, 128)
    assert batch.kv_last_page_len.tolist() == [1, 16]
    tables = (batch.qo_indptr, batch.kv_indptr, batch.kv_indices, batch.kv_lens, batch.block_table)
    assert all(table.dtype == torch.int32 and table.data_ptr() % 16 == 0 for table in tables)


def test_only_whole_cached_pages_are_shared_and_twins_keep_their_own():
    requests = (Request(1, 50), Request(1, 60, prefix=40), Request(30, 50, prefix=48), Request(1, 50, id=0))
    owner, follower, writer, twin = Batch(Case(requests)).block_table.tolist()
    assert [a == b for a, b in zip(owner, follower, strict=True)] == [True, True, False, False]
    assert [a == b for a, b in zip(owner, writer, strict=True)] == [True, False, False, False]
    assert not set(owner) & set(twin)


def test_every_slot_that_no_request_owns_is_filled():
    case = Case((Request(2, 21),), q_heads=2, head_dim=16, page_gap=1, layers=2, page_padding=8, unused="nan")
    for appended, tokens in ((True, 21), (False, 19)):
        memory = Batch(case, appended=appended).cache_memory()
        assert [int(pool.isfinite().sum()) for pool in memory] == [tokens * 2 * 16] * 2


def test_fused_inputs_are_views_of_one_tensor():
    batch = Batch(Case((Request(3, 9),), q_heads=4, kv_heads=2, head_dim=16, q_layout="fused"))
    assert batch.q.stride(0) == batch.k_new.stride(0) == batch.v_new.stride(0) == (4 + 2 + 2) * 16
    assert batch.k_new.data_ptr() - batch.q.data_ptr() == 4 * 16 * 2
    assert torch.equal(batch.v_new, batch.unpaged()[1][-3:])


def test_mla_views_share_one_pool():
    batch = Batch(Case((Request(1, 9),), kind="mla", page_size=64))
    assert batch.ckv.stride() == batch.k_pe.stride() == (64 * 576, 576, 1)
    assert torch.equal(torch.cat([batch.q_nope, batch.q_pe], dim=-1), batch.q)
    assert batch.sm_scale == 192**-0.5


def test_pointer_pages_are_separate_allocations():
    batch = Batch(
        Case((Request(1, 40),), pointers=True, layout="HND", layers=3, layer=1, page_order="reversed")
    )
    assert batch.pages[0].shape == (3, 2, 8, 16, 128)
    assert batch.page_pointers.tolist() == [batch.pages[i].untyped_storage().data_ptr() for i in (2, 1, 0)]


def test_writing_to_a_batch_leaves_the_tokens_alone():
    case = Case((Request(2, 5),), sinks=True)
    tokens = Tokens.generate(case)
    batch = Batch(case, tokens=tokens)
    for tensor in (batch.q, batch.k_cache, batch.v_cache, batch.sinks, batch.k_new, batch.kv_lens):
        tensor.zero_()
    fresh = Tokens.generate(case)
    assert all(torch.equal(getattr(tokens, name), getattr(fresh, name)) for name in ("q", "k", "v", "sinks"))
    assert Batch(case).kv_lens.tolist() == [5]


def test_assigned_pointer_pages_are_the_ones_read_back():
    batch = Batch(Case((Request(1, 40),), q_heads=1, head_dim=64, layout="HND", pointers=True))
    batch.pages = [torch.full_like(page, 3) for page in batch.pages]
    assert (batch.unpaged()[0] == 3).all()


def test_very_many_pointer_pages_share_allocations_and_still_read_back():
    case = Case((Request(1, 3000),), q_heads=1, head_dim=64, page_size=1, layout="HND", pointers=True)
    batch = Batch(case)
    assert 200 < len({page.untyped_storage().data_ptr() for page in batch.pages}) <= 256
    assert batch.page_pointers.tolist() == [batch.pages[i].data_ptr() for i in batch.host.kv_indices]
    batch.pages[batch.kv_indices[1777]][0, 1] = 5
    k, v = batch.unpaged()
    assert torch.equal(k, Tokens.generate(case).k)
    assert (v == 5).all(-1).nonzero().tolist() == [[1777, 0]]
