"""Append, RoPE and merge."""

import math

import pytest
import torch

import checksame_kernels as ck

FP8 = torch.float8_e4m3fn


def normal(*shape, dtype=torch.bfloat16, device="cpu"):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device, dtype)


@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_append_writes_each_requests_last_slots_and_no_others(device, table_of, layout):
    _, k, v = normal(7, 3, 2, 64, device=device).unbind(1)
    pool = torch.full((5, 2, 4, 2, 64), 9, dtype=k.dtype, device=device)
    expected = pool.clone()
    for token, slot in enumerate([3, 4, 5, 12, 13, 14, 15]):
        expected[slot // 4, :, slot % 4] = torch.stack([k[token], v[token]])
    table = table_of((3, 6), (0, 2), (4, 4), page_size=4)
    ck.append_kv(k, v, table, pool if layout == "NHD" else pool.transpose(2, 3), layout=layout)
    assert torch.equal(pool, expected)


def test_append_to_pointer_pages_leaves_other_layers(device, table_of):
    k, v = normal(2, 5, 2, 64, device=device)
    pages = [torch.zeros(3, 2, 2, 4, 64, dtype=k.dtype, device=device) for _ in range(2)]
    ck.append_kv(k, v, table_of((5, 5), page_size=4).to_pointers(pages), ck.PointerPages(pages[0], 1))
    stored = torch.cat(pages, dim=3).transpose(2, 3)  # [layers, 2, slots, heads, dim]
    assert torch.equal(stored[1, :, :5], torch.stack([k, v]))
    assert not stored[::2].any()
    assert not stored[1, :, 5:].any()


def test_append_mla_to_views_of_one_pool(device, table_of):
    rows, pool = normal(3, 576, device=device), torch.zeros(2, 4, 576, dtype=torch.bfloat16, device=device)
    ck.append_mla(*rows.split([512, 64], -1), table_of((3, 6), page_size=4), *pool.split([512, 64], -1))
    assert torch.equal(pool.flatten(0, 1), torch.nn.functional.pad(rows, (0, 0, 3, 2)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_append_rounds_every_value_to_fp8_as_torch_does(device, table_of, dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype).reshape(4, 1, -1)
    pool = torch.zeros(1, 2, 4, 1, 2**14, device=device).to(FP8)
    rows = values.to(device)
    ck.append_kv(rows, rows, table_of((4, 4), page_size=4), pool, v_scale=0.3)
    for stored, scale in zip(pool[0].cpu(), (1.0, 0.3), strict=True):
        expected = (values.float() / torch.tensor([scale])).clamp(-448, 448).to(FP8)
        torch.testing.assert_close(stored.float(), expected.float(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("offset", [0, 1], ids=["aligned", "unaligned"])
@pytest.mark.parametrize(
    "rope", [ck.Rope(), ck.Rope(base=5e5, scale=4.0, dim=48, interleaved=True), ck.Rope(dim=42)], ids=str
)
def test_rope_turns_pairs_in_place_at_long_positions(device, rope, offset):
    fused = normal(4, 93, 136, device=device)[..., offset : offset + 128]
    positions = torch.tensor([0, 1, 4097, 1_000_003], dtype=torch.int32, device=device)
    dim = rope.dim or 128
    order = torch.arange(dim).reshape(-1, 2) if rope.interleaved else torch.arange(dim).reshape(2, -1).T
    frequencies = rope.base ** (-torch.arange(0, dim, 2, device=device).double() / dim) / rope.scale
    expected = fused.double()
    pairs = torch.view_as_complex(expected[:, :91, order].contiguous())
    expected[:, :91, order] = torch.view_as_real(
        pairs * torch.exp(1j * positions[:, None, None] * frequencies)
    )

    ck.apply_rope(fused[:, :84], fused[:, 84:91], positions, rope)
    torch.testing.assert_close(fused.double(), expected, rtol=2**-8, atol=1e-6)


def test_merging_an_unequal_split_equals_one_pass(device):
    scores, v = 5 * normal(3, 2, 40, dtype=torch.float64), normal(40, 200, dtype=torch.float64)
    parts = [(scores[..., keys], v[keys]) for keys in (slice(3), slice(0), slice(3, 40))]
    outs = torch.stack([s.softmax(-1) @ values for s, values in parts])
    outs[1] = math.nan
    lses = torch.stack([s.logsumexp(-1) for s, _ in parts])
    out, lse = ck.merge(outs.to(device, torch.float32), lses.to(device, torch.float32))
    torch.testing.assert_close(out.cpu(), (scores.softmax(-1) @ v).float())
    torch.testing.assert_close(lse.cpu(), scores.logsumexp(-1).float())


@pytest.mark.parametrize(("parts", "dim"), [(2, 128), (37, 128), (5, 7), (2, 0)])
def test_merge_weighs_parts_by_their_lse(device, parts, dim):
    outs = normal(parts, 5, 3, dim, device=device)
    lses = 20 * normal(parts, 5, 3, dtype=torch.float32, device=device)
    out, lse = ck.merge(outs, lses)
    expected = (lses.double().softmax(0)[..., None] * outs).sum(0)
    torch.testing.assert_close(out.double(), expected, rtol=2**-8, atol=1e-6)
    torch.testing.assert_close(lse, lses.logsumexp(0))


def test_merging_empty_parts_gives_an_empty_row(device):
    out, lse = ck.merge(
        torch.ones(2, 1, 1, 8, device=device), torch.full((2, 1, 1), -math.inf, device=device)
    )
    assert not out.any()
    assert lse.item() == -math.inf


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
@pytest.mark.parametrize("layout", ["NHD", "HND"])
def test_a_captured_append_follows_its_slot_mapping_and_skips_padding(device, layout, dtype):
    _, k, v = normal(6, 3, 2, 64, device=device).unbind(1)
    pool = torch.full((5, 2, 3, 2, 64), 9, dtype=k.dtype, device=device)
    expected, slots = pool.clone(), torch.full((5, 2), -1, dtype=dtype, device=device)[:, 0]
    arguments = (k, v, slots, pool if layout == "NHD" else pool.transpose(2, 3), None, layout)
    ck.append_kv_slots(*arguments)
    graph = torch.cuda.CUDAGraph() if pool.is_cuda else ck.EmulatedGraph()
    with torch.cuda.graph(graph) if pool.is_cuda else graph:
        ck.append_kv_slots(*arguments)
    for mapping in ([14, -1, 0, 15, 7], [-7, 3, 2**31 - 1, 14, -1]):  # the pool has 15 slots
        slots.copy_(torch.tensor(mapping))
        graph.replay()
        for token, slot in enumerate(mapping):
            if 0 <= slot < 15:
                expected[slot // 3, :, slot % 3] = torch.stack([k[token], v[token]])
        assert torch.equal(pool, expected)


def test_a_tables_slot_mapping_appends_as_the_table_does(device, table_of):
    table = table_of((3, 6), (0, 2), (4, 4), page_size=4)
    slots = ck.slot_mapping(table)
    assert slots.tolist() == [3, 4, 5, 12, 13, 14, 15]
    k, v, rows = (
        normal(7, 2, 192, device=device),
        normal(7, 2, 128, device=device),
        normal(7, 576, device=device),
    )
    stored = []
    for places, kv, mla in (
        (table, ck.append_kv, ck.append_mla),
        (slots.to(device), ck.append_kv_slots, ck.append_mla_slots),
    ):
        pools = [torch.zeros(4, 4, 2, dim, device=device).to(FP8) for dim in (192, 128)]
        latent = rows.new_zeros(4, 4, 576)
        kv(k, v, places, *pools, k_scale=0.3, v_scale=2.0)
        mla(*rows.split([512, 64], -1), places, *latent.split([512, 64], -1))
        stored.append([each.view(torch.uint8) for each in (*pools, latent)])
    assert all(map(torch.equal, *stored))
    assert all(each.any() for each in stored[0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"slot_mapping": torch.zeros(4, dtype=torch.int64)}, "4 slots, but k has 3 tokens"),
        ({"slot_mapping": torch.zeros(3)}, "the dtype of slot_mapping is torch.float32"),
        ({"slot_mapping": torch.zeros(3, dtype=torch.int64, device="meta")}, "slot_mapping is on meta"),
        ({"slot_mapping": [0, 1, 2]}, "slot_mapping is a list"),
        (
            {"v_cache": normal(2, 8, 1, 64)},
            r"v_cache has shape \[2, 8, 1, 64\]; expected \[pages=2, page_size=4",
        ),
        ({"k_cache": ck.PointerPages(normal(1, 2, 1, 4, 64), 0), "v_cache": None}, "use append_kv"),
    ],
)
def test_an_append_to_slots_names_a_bad_argument(changes, message):
    rows, pool = normal(3, 1, 64), normal(2, 4, 1, 64)
    good = {"k": rows, "v": rows, "slot_mapping": torch.arange(3), "k_cache": pool, "v_cache": pool.clone()}
    with pytest.raises(ValueError, match=message):
        ck.append_kv_slots(**good | changes)
