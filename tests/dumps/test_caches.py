import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import checksame

LENGTHS = [5, 0, 8]


@pytest.fixture(scope="module")
def paged(randn):
    """The same tokens on pages of any size and order, with noise in the unused slots."""

    def place(page_size, order, wrong=None):
        cache, free, pages = randn(16, page_size, 2, 8, seed=50 + order[0]), list(order), []
        for request, length in enumerate(LENGTHS):
            pages.append([free.pop() for _ in range(-(-length // page_size))])
            for token in range(length):
                sign = -1 if (request, token) == wrong else 1
                cache[pages[-1][token // page_size], token % page_size] = sign * randn(
                    2, 8, seed=request * 9 + token
                )
        return cache, pages

    return place


def ragged(pages, page_size):
    return {
        "kv_indptr": torch.tensor([0, *map(len, pages)]).cumsum(0),
        "kv_indices": torch.tensor([page for held in pages for page in held] + [-77]),
        "kv_last_page_len": torch.tensor([(n - 1) % page_size + 1 if n else 0 for n in LENGTHS]),
    }


PLACEMENTS = st.tuples(st.sampled_from([1, 3, 4, 16]), st.permutations(range(16)))


@settings(max_examples=25, derandomize=True, deadline=None)
@given(PLACEMENTS, PLACEMENTS, st.integers(0, 7))
def test_dumped_tables_put_caches_in_token_order(dump, paged, first, second, token):
    def write(page_size, order, wrong=None):
        cache, pages = paged(page_size, order, wrong)
        return dump(
            {"layer_0_k_cache.pt": cache, **{f"{k}.pt": v for k, v in ragged(pages, page_size).items()}}
        )

    a = write(*first)
    checksame.assert_same(a, write(*second), exact=True)
    found = checksame.diff(a, write(*second, (2, token))).first_divergence.comparison.details.cache["b"]
    page = paged(*second)[1][2][token // second[0]]
    assert found == {"request": 2, "token": token, "page": page, "slot": token % second[0]}


def test_given_tables_and_layouts(dump, paged):
    (cache_a, pages_a), (cache_b, pages_b) = paged(4, range(16)), paged(3, range(15, -1, -1))
    a, b = dump({"layer_0.pt": cache_a}), dump({"layer_0.pt": cache_b.transpose(1, 2)})
    tables = dump({"a.pt": ragged(pages_a, 4), "b.json": {"block_table": pages_b, "seq_lens": LENGTHS}})
    options = {"page_table_a": tables / "a.pt", "page_table_b": tables / "b.json"}
    assert checksame.diff(a, b, kv_layout="NHD,HND", exact=True, **options).ok
    assert "its page table does not fit" in checksame.diff(a, b, **options).problems[0].cause


def test_unused_slots_are_reported_apart(dump, paged):
    cache, pages = paged(4, range(16))
    other = cache.clone()
    other[0, :3] = torch.nan
    report = checksame.assert_same(dump({"x.pt": cache}), dump({"x.pt": other}), page_table=ragged(pages, 4))
    unused = report.comparisons[0].unused
    assert (unused.count, unused.with_nan, unused.differing) == ((51, 51), (0, 3), 3)


def test_tables_with_other_lengths_fail(dump, paged):
    cache, pages = paged(4, range(16))
    table = ragged(pages, 4)
    shorter = {**table, "kv_last_page_len": torch.tensor([1, 0, 3])}
    report = checksame.diff(*(dump({"x.pt": {"k_cache": cache, **fields}}) for fields in (table, shorter)))
    assert {item.key.name for item in report.comparisons if item.status == "diverged"} == {
        "x.k_cache",
        "x.kv_lens",
    }
