from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import checksame_kernels as ck
from checksame_kernels.planning.scanning import scanned
from checksame_kernels.planning.validation import to_host
from checksame_kernels.runtime.params import Divisor


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


TABLE = ck.PageTable(ints(0, 2, 2, 3), ints(0, 2, 2, 3), ints(5, 1, 4, -99), ints(4, 0, 1), 4)


def test_the_spellings_of_a_table():
    assert TABLE.kv_lens().tolist() == [8, 0, 1]
    assert TABLE.block_table(fill=-1).tolist() == [[5, 1], [-1, -1], [4, -1]]
    assert [each.tolist() for each in TABLE.positions()] == [[0, 0, 2], [6, 7, 0]]
    pages = [torch.empty(64) for _ in range(6)]
    pointers = TABLE.to_pointers(pages)
    assert pointers.kv_indices.tolist() == [pages[index].data_ptr() for index in (5, 1, 4)]
    assert pointers.from_pointers(pages).kv_indices.tolist() == [5, 1, 4]
    ck.validate(pointers, appending=True)
    ck.validate(TABLE, pool_pages=6, appending=True, kv_lens=[8, 0, 1])


@given(st.lists(st.integers(0, 70), max_size=6), st.integers(1, 33))
def test_a_block_table_round_trips(lengths, page_size):
    blocks = torch.arange(len(lengths) * 70).reshape(-1, 70)
    table = ck.PageTable.from_block_table(blocks, lengths, [0] * len(lengths), page_size)
    ck.validate(table, kv_lens=lengths)
    for row, back, length in zip(blocks.tolist(), table.block_table(fill=-1).tolist(), lengths, strict=True):
        assert [page for page in back if page >= 0] == row[: -(-length // page_size)]


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"kv_last_page_len": ints(0, 0, 1)}, {}, "request 0 has a last page length of 0"),
        ({"kv_last_page_len": ints(4, 0, 5)}, {}, "request 2 has a last page length of 5"),
        ({}, {"pool_pages": 5}, r"request 0: kv_indices\[0\] = 5 is outside the pool of 5"),
        ({"kv_indices": ints(5, 1, -1)}, {}, r"request 2: kv_indices\[2\] = -1"),
        ({"kv_indices": ints(5, 1)}, {}, "request 2 ends at kv_indptr 3"),
        ({}, {"kv_lens": [9, 0, 1]}, "request 0 has a length of 9, but its 2 pages"),
        ({"qo_indptr": ints(0, 2, 1, 3)}, {}, "request 1 has a qo_indptr that falls"),
        ({"kv_indptr": ints(1, 2, 2, 3)}, {}, "kv_indptr begins at 1"),
        ({"kv_indptr": ints(0, 2)}, {}, "need 4 entries"),
        ({"kv_last_page_len": ints(4, 0, 1).half()}, {}, "kv_last_page_len has the dtype torch.float16"),
        ({"kv_indices": ints(5, 1, 4).long()}, {}, "page indices must have the dtype int32"),
        ({"page_size": 2**30}, {}, "request 0 has 1073741828 keys"),
        ({"qo_indptr": ints(0, 2, 3, 4)}, {"appending": True}, "request 1 appends 1 tokens to a length of 0"),
        (
            {"kv_indices": ints(5, 1, 1), "kv_last_page_len": ints(4, 0, 3)},
            {"appending": True},
            "request 0 .* and request 2 .* both append to slot 2 of page 1",
        ),
    ],
)
def test_validate_names_the_request_and_the_fault(changes, options, message):
    with pytest.raises(ck.PageTableError, match=message):
        ck.validate(replace(TABLE, **changes), **options)


def test_an_append_must_not_land_on_a_key_in_use():
    def validate(blocks, kv_lens, qo_lens, **options):
        ck.validate(ck.PageTable.from_block_table(blocks, kv_lens, qo_lens, 16), appending=True, **options)

    with pytest.raises(ck.PageTableError, match=r"request 1 \(position 16\).* position 0 of request 0"):
        validate([[0, 1], [2, 0]], [21, 17], [1, 1], window_left=-1)
    with pytest.warns(UserWarning, match="never allocated.*window_left"):
        validate([[0, 1], [2, 0]], [21, 17], [1, 1])
    with pytest.raises(ck.PageTableError, match="slot 0 of page 4, which holds position 0 of request 0"):
        validate([[4, 4]], [17], [1], window_left=16)
    validate([[4, 4]], [17], [1], window_left=15)  # a ring
    validate([[0, 1], [0, 2]], [20, 18], [20, 2], window_left=-1)  # a prefix that this step appends


def test_conversions_refuse_what_they_cannot_spell():
    with pytest.raises(ck.PageTableError, match=r"a page is .* strides \[1, 8\] .* must be alike"):
        TABLE.to_pointers([torch.empty(8, 8)] * 5 + [torch.empty(8, 8).T])
    with pytest.raises(ck.PageTableError, match="ends at 3, past 1 kv_indices"):
        replace(TABLE, kv_indices=ints(1)).block_table()
    with pytest.raises(ck.PageTableError, match="block_table is no tensor"):
        ck.PageTable.from_block_table([[1, 2], [3]], [1, 1], [1, 1], 4)
    assert ck.PageTable.from_block_table(np.array([[3, 2]]), [5], [1], 4).kv_indices.tolist() == [3, 2]


@pytest.mark.parametrize(
    ("lengths", "message"),
    [(torch.tensor([2049.0]).half(), "must be integers"), ([9], "take 3 pages"), ([-1], "kv_lens -1")],
)
def test_bad_lengths_for_a_block_table(lengths, message):
    with pytest.raises(ck.PageTableError, match=message):
        ck.PageTable.from_block_table(ints(0, 1)[None], lengths, [1], 4)


@given(st.integers(0, 2**31 - 1), st.integers(1, 2**31 - 1) | st.integers(1, 300))
def test_division_by_multiplication_is_exact(n, by):
    divisor = Divisor.of(np.int64(by))
    for number in (n, n // by * by, max(n // by * by - 1, 0), 2**31 - 1):
        assert ((number * divisor.multiplier >> 32) + number) % 2**32 >> divisor.shift == number // by


@given(
    st.lists(st.tuples(st.integers(0, 3), st.integers(0, 40)), max_size=4),
    st.sampled_from([1, 4, 2**30]),
    st.lists(
        st.tuples(st.integers(0, 3), st.integers(0, 9), st.sampled_from([-1, 0, 1, 5, 2**31 - 1])), max_size=1
    ),
)
@settings(max_examples=300)
def test_the_quick_scan_takes_just_the_tables_that_the_checks_pass(requests, page_size, damage):
    queries, keys = ([request[i] for request in requests] for i in (0, 1))
    table = ck.PageTable.from_block_table(
        torch.arange(len(keys) * 40).reshape(-1, 40), keys, queries, page_size
    )
    for array, place, value in damage:
        tensor = (table.qo_indptr, table.kv_indptr, table.kv_indices, table.kv_last_page_len)[array]
        tensor[place % max(len(tensor), 1) :][:1] = value
    quick = scanned(table)
    try:
        checked = to_host(table)
    except ck.PageTableError:
        assert quick is None
    else:
        np.testing.assert_equal(quick._replace(addresses=None), checked._replace(addresses=None))


def test_the_quick_scan_leaves_strided_tables_to_the_checks():
    assert scanned(TABLE).pages.tolist() == [5, 1, 4]
    assert scanned(replace(TABLE, kv_indices=ints(5, 0, 1, 0, 4)[::2])) is None
