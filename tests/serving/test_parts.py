from dataclasses import replace

import pytest
import torch

import checksame
import checksame_kernels as ck
from checksame import backends
from checksame.backends.adapters.graphs import Padding, over_static_tables
from checksame.backends.adapters.own_kernels import page_table
from checksame.backends.adapters.triton_decode import TritonDecode
from checksame.checks.flows.earlier import placed_within
from checksame.page_tables import Capacity, CapacityError
from checksame.problem import Batch, Case, Request
from checksame.serving import MetadataBuffers, PerDevice, route, split_qkv

BLOCKS = torch.tensor([[7, 2, 9], [4, 5, -1]], dtype=torch.int32)


def test_the_page_table_tools_are_public():
    table = checksame.PageTable.from_block_table(BLOCKS, [9, 4], [1, 1], 4)
    assert table.block_table(fill=-1).tolist() == [[7, 2, 9], [4, -1, -1]]
    with pytest.raises(checksame.PageTableError, match=r"request 0: .* outside the pool of 9"):
        checksame.validate(table, pool_pages=9)


def test_metadata_of_a_prefill_and_then_a_decode_step_share_their_memory():
    buffers = MetadataBuffers(Capacity(2, 5, 5), "cpu")
    prefill = buffers.fill(BLOCKS, [6, 0], [2, 3], page_size=4)
    assert {name: array.tolist() for name, array in vars(prefill).items()} == {
        "qo_indptr": [0, 2, 5],
        "kv_indptr": [0, 2, 3],
        "kv_indices": [7, 2, 4],
        "kv_last_page_len": [4, 3],
        "kv_lens": [8, 3],
        "batch_indices": [0, 0, 1, 1, 1],
        "positions": [6, 7, 0, 1, 2],
    }
    decode = buffers.fill(BLOCKS, [8, 3], [1, 1], page_size=4)
    assert (decode.kv_indices.tolist(), decode.positions.tolist()) == ([7, 2, 9, 4], [8, 3])
    assert [x.data_ptr() for x in vars(decode).values()] == [x.data_ptr() for x in vars(prefill).values()]
    assert len({x.untyped_storage().data_ptr() for x in vars(decode).values()}) == 1


@pytest.mark.parametrize("short", ["requests", "tokens", "pages"])
def test_a_step_past_the_capacity_is_refused_and_the_last_one_stays(short):
    buffers = MetadataBuffers(replace(Capacity(2, 2, 2), **{short: 1}), "cpu")
    last = buffers.fill(BLOCKS[:1], [2], [1], page_size=4)
    with pytest.raises(CapacityError, match=f"the step has 2 {short}; the buffers hold 1"):
        buffers.fill(BLOCKS, [3, 3], [1, 1], page_size=4)
    assert last.positions.tolist() == [2]


def test_q_k_and_v_are_views_of_the_biased_projection():
    fused = torch.zeros(3, 4 * 8 + 2 * 8 + 2 * 4)
    q, k, v = split_qkv(fused, 4, 2, 8, 4, bias=torch.arange(56.0))
    assert [float(x[2, 1, 0]) for x in (q, k, v)] == [8, 40, 52]
    k.zero_()
    assert not fused[:, 32:48].any()
    with pytest.raises(ValueError, match=r"expected \[tokens, 64\]"):
        split_qkv(fused, 4, 2, 8)


@pytest.mark.parametrize("group", [*range(1, 11), 16])
def test_only_decode_with_a_small_group_goes_to_the_decode_kernel(group):
    assert route([1, 1], group)[0] == ("flashinfer-decode" if group <= 5 else "flashinfer-fa2")
    assert route(torch.tensor([1, 1]), group) == route([1, 1], group)
    assert route([1, 2], group) == ["flashinfer-fa2", "checksame"]


@pytest.mark.parametrize(
    ("qo_lens", "off", "first"),
    [
        ([32, 32], [], "flashmla"),
        ([33, 33], [], "flashinfer-fa2"),
        ([1, 2], [], "flashinfer-fa2"),
        ([1, 1], ["flashmla"], "flashinfer-fa2"),
        ([1, 1], ["flashmla", "flashinfer"], "triton"),
    ],
)
def test_mla_goes_to_flashmla_for_one_short_query_length(qo_lens, off, first):
    assert route(qo_lens, 128, mla=True, off=off)[0] == first


def test_one_call_plans_every_device_and_a_refusal_leaves_no_old_plan():
    planned = []

    class Wrapper:
        def __init__(self, device):
            self.device = device

        def plan(self, table):
            planned.append((self.device.type, table))
            if table == "too large":
                raise CapacityError(self.device.type)

    wrappers = PerDevice(Wrapper)
    assert wrappers["cpu"] is wrappers[torch.device("cpu")] is not wrappers["meta"]
    wrappers.plan_all("small")
    with pytest.raises(CapacityError, match="cpu"):
        wrappers.plan_all("too large")
    assert planned == [(device, table) for table in ("small", "too large") for device in ("cpu", "meta")]


def test_a_captured_graph_survives_more_pages_until_its_buffers_are_full():
    batch = Batch(Case((Request(1, 4000),), kv_heads=1, q_heads=4, page_size=1))
    wrappers = PerDevice(lambda device: ck.PagedAttention(device, Capacity(1, 1, pages=8)))
    wrapper, eager = wrappers["cpu"], ck.PagedAttention("cpu")

    def plan(call, keys):
        table = ck.PageTable.from_block_table(batch.block_table, [keys], [1], 1)
        call(table, q_heads=4, kv_heads=1, qk_dim=128, dtype=batch.dtype)

    plan(wrappers.plan_all, 8)
    with ck.EmulatedGraph() as graph:
        out, _ = wrapper.run(batch.q, batch.k_cache, batch.v_cache)
    with pytest.raises(CapacityError, match="the capacity is 8"):
        plan(wrappers.plan_all, 12)
    wrappers.grow(4000)
    plan(wrappers.plan_all, 12)
    plan(eager.plan, 12)
    graph.replay()
    assert torch.equal(out, eager.run(batch.q, batch.k_cache, batch.v_cache)[0])
    with pytest.raises(CapacityError, match="a captured graph holds its buffer"):
        plan(wrappers.plan_all, 4000)


@pytest.mark.parametrize(("decode", "qo_lens"), [(False, [1, 1, 0, 0, 38]), (True, [1, 1, 1, 1])])
def test_padding_gives_a_valid_table_of_fixed_size_that_begins_with_the_batch(decode, qo_lens):
    batch = Batch(Case((Request(1, 33), Request(1, 16)), page_order="reversed"))
    padding = Padding(backends.Capacity(4, 40, pages=4), batch.page_size, decode)
    padded = padding.pad(batch)
    table = page_table(padded)
    ck.validate(table, len(batch.k_cache), kv_lens=padded.kv_lens)
    assert (table.qo_indptr.diff().tolist(), padding.rows) == (qo_lens, sum(qo_lens))
    assert table.kv_indices[:4].tolist() == batch.kv_indices.tolist()
    assert len(table.kv_indices) <= padding.pages
    assert torch.equal(padded.block_table, table.block_table(fill=len(batch.k_cache) - 1))


def test_a_kernel_on_refilled_static_tables_gives_the_later_batchs_output():
    triton = TritonDecode(torch.device("cpu"))
    later = Batch(Case((Request(1, 33), Request(1, 16)), q_heads=2, kv_heads=1, page_order="reversed"))
    first = replace(later.case, requests=(Request(1, 5), Request(1, 1)))
    early = Batch(first, host=placed_within(later.host, first), cache=later.cache)
    static, refill = over_static_tables(early, Padding(backends.Capacity(3, 3, 4), 16, decode=True))
    refill(later)
    static.q[:2] = later.q
    assert torch.equal(triton.run(static)[0][:2], triton.run(later)[0])
