"""A call is checked once for each layout of its arguments. Later calls must still be right, or refused."""

from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
import torch

import checksame_kernels as ck
from checksame_kernels.families.variants import Run
from checksame_kernels.ops import merging, rope
from checksame_kernels.runtime.params import Pool, Rows

SHAPE = {"q_heads": 4, "kv_heads": 1, "qk_dim": 128, "dtype": torch.bfloat16}


def normal(*shape, device="cpu"):
    return torch.randn(shape).to(device, torch.bfloat16)


def shifted(x):
    """The same shape and strides, two bytes further on."""
    return x.new_zeros(x.numel() + 1)[1:].view(x.shape)


@pytest.mark.parametrize("kind", ["paged", "mla"])
def test_one_prepared_run_serves_other_tensors_and_batch_sizes(device, family, table_of, kind):
    attention = (ck.MlaAttention if kind == "mla" else ck.PagedAttention)(device)
    shape, dim = ({"heads": 4, "dtype": torch.bfloat16}, 576) if kind == "mla" else (SHAPE, 128)
    kept, prepared = [], set()
    for tokens in (2, 3, 4):
        attention.plan(
            table_of((tokens, 90)), **shape, sm_scale=0.0625, causal=False, splits=2, kernel=family
        )
        q, pool = normal(tokens, 4, dim, device=device), normal(6, 16, dim, device=device)
        if kind == "mla":
            out, _ = attention.run(*q.split([512, 64], -1), *pool.split([512, 64], -1))
        else:
            out, _ = attention.run(q, pool[:, :, None], pool[:, :, None])
        keys = pool.flatten(0, 1)[:90].float()
        expected = (q.float() @ keys.T / 16).softmax(-1) @ keys[:, :512]
        torch.testing.assert_close(out.float(), expected, atol=2**-6, rtol=2**-7)
        kept += [q, pool, out]  # so that no address comes again
        prepared |= set(attention._plan.runs)
    assert len(prepared) == 1


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("q", shifted, "multiple of 16 bytes"),
        ("q", lambda q: q.view(torch.float16), "the dtype of q"),
        ("q", lambda q: q.to("meta"), "q is on meta"),
        ("q", lambda q: q.untyped_storage(), "q is a UntypedStorage"),
        ("k_cache", shifted, "multiple of 16 bytes"),
        ("k_cache", lambda pool: pool[:2], "outside the pool of 2 pages"),
        ("k_cache", lambda pool: ck.PointerPages(pool, None), "expected int64 addresses"),
        ("out", lambda out: out[:2], "out has shape"),
        ("out", lambda out: out[:1].expand(3, -1, -1), "expanded tensor"),
        ("k_scale", Decimal, r"k_scale is Decimal\('1'\)"),
        ("k_scale", torch.tensor, "k_scale is tensor"),
        ("k_scale", lambda scale: [scale], r"k_scale is \[1.0\]"),
    ],
)
def test_a_bad_argument_is_refused_after_a_good_call(table_of, name, change, message):
    attention = ck.PagedAttention("cpu")
    attention.plan(table_of((3, 40)), **SHAPE)
    good = {
        "q": normal(3, 4, 128),
        "k_cache": normal(3, 2, 16, 1, 128),
        "out": normal(3, 4, 128),
        "k_scale": 1.0,
    }
    attention.run(**good)
    with pytest.raises(ValueError, match=message):
        attention.run(**good | {name: change(good[name])})


def test_a_prepared_run_is_held_to_each_new_plan(table_of):
    attention, q, pool = ck.PagedAttention("cpu"), normal(3, 4, 128), normal(3, 2, 16, 1, 128)
    attention.plan(table_of((3, 40)), **SHAPE)
    attention.run(q, pool)
    for request, message in (((3, 49), "outside the pool of 3"), ((2, 40), "stale"), ((4, 40), "stale")):
        attention.plan(table_of(request), **SHAPE)
        with pytest.raises(ValueError, match=message):
            attention.run(q, pool)


def test_one_token_is_no_model_for_more():
    """A single row's stride is never used, so it is neither checked nor kept."""
    x, positions = normal(1, 1, 64).expand(2, 1, 64), torch.zeros(2, dtype=torch.int32)
    ck.apply_rope(x[:1], x[:1], positions[:1])
    with pytest.raises(ValueError, match="expanded tensor"):
        ck.apply_rope(x, x, positions)


def test_equal_options_of_another_type_are_checked_again():
    x, positions = normal(2, 1, 64), torch.zeros(2, dtype=torch.int32)
    ck.apply_rope(x, x.clone(), positions, ck.Rope(dim=32))
    with pytest.raises(ValueError, match=r"RoPE dim is 32\.0"):
        ck.apply_rope(x, x.clone(), positions, ck.Rope(dim=32.0))


def test_small_kernels_prepare_once_for_all_batch_sizes_and_threads(device):
    def call(tokens):
        outs, lses = normal(2, tokens, 3, 64, device=device), torch.zeros(2, tokens, 3, device=device)
        torch.testing.assert_close(ck.merge(outs, lses)[0], outs.float().mean(0).bfloat16())
        before, positions = outs.clone(), torch.arange(2 * tokens, dtype=torch.int32, device=device)
        ck.apply_rope(outs[0], outs[1], positions[::2], ck.Rope(dim=2))
        turned = torch.view_as_complex(before[..., :2].float().contiguous()) * torch.exp(
            1j * positions[::2, None]
        )
        torch.testing.assert_close(outs[..., :2].float(), torch.view_as_real(turned), atol=1e-5, rtol=2**-8)

    call(2)
    prepared = len(merging._calls), len(rope._calls)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(call, range(3, 30)))
    assert (len(merging._calls), len(rope._calls)) == prepared


def test_a_variant_launches_whole_addresses(device, family, table_of):
    attention, q, k = (
        ck.PagedAttention(device),
        normal(3, 4, 128, device=device),
        normal(3, 16, 1, 128, device=device),
    )
    attention.plan(table_of((3, 40)), **SHAPE, kernel=family, splits=1)
    expected, lse = attention.run(q, k, k)
    plan, out = attention._plan, torch.zeros_like(expected)
    params, variant = plan.settings.params(), plan.schedule.variant
    params.plan, params.lse = attention._buffers.words.data_ptr(), Rows(lse.data_ptr(), 16, 4)
    params.q, params.out = (Rows(x.data_ptr(), 1024, 256) for x in (q, out))
    params.k = params.v = Pool(k.data_ptr(), 4096, 256, 0)
    variant.launch(variant.load(device), Run(device, params, plan.settings, 3, 3, 1, False))
    assert torch.equal(out, expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ckv": shifted(normal(3, 512))}, "multiple of 16 bytes"),
        ({"ckv": normal(2, 512)}, "slot_mapping has 3 slots, but ckv has 2"),
        ({"k_pe": normal(3 + 128, 64)}, "k_pe has shape"),  # 128 more tokens: the same in their low 7 bits
        ({"k_pe": None}, "k_pe is a NoneType"),
        ({"ckv_cache": normal(1, 1, 1, 1, 16, 512)}, "the ckv cache has shape"),
        ({"k_scale": [1.0]}, r"k_scale is \[1.0\]"),
        ({"k_scale": 2.0}, "only an fp8 cache is scaled"),
    ],
)
def test_a_bad_append_is_refused_after_a_good_one(change, message):
    good = {
        "ckv": torch.nn.Parameter(normal(3, 512)),  # a subclass of Tensor
        "k_pe": normal(3, 64),
        "slot_mapping": torch.arange(3),
        "ckv_cache": normal(1, 16, 512),
        "k_pe_cache": normal(1, 16, 64),
    }
    ck.append_mla_slots(**good)
    assert torch.equal(good["ckv_cache"][0, :3], good["ckv"])
    with pytest.raises(ValueError, match=message):
        ck.append_mla_slots(**good | change)
