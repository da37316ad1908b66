"""fp8 queries, MLA's options and widths, and head dim 512, against plain torch."""

import math

import pytest
import torch

import checksame_kernels as ck
from checksame_kernels.families import sm80
from checksame_kernels.planning import routing
from checksame_kernels.runtime.chips import chip_of

FP8 = torch.float8_e4m3fn
BATCHES = {"decode": [(1, 100), (2, 37)], "prefill": [(40, 70), (1, 0)]}


def expected(q, k, v, requests, scale, window_left=-1, cap=0.0, sinks=None):
    """`k` and `v` are `[pages, 16, kv_heads, dim]`, and requests take consecutive pages."""
    q, k, v = (x.cpu().double() for x in (q, k.flatten(0, 1), v.flatten(0, 1)))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    slots, first, seen = torch.arange(len(k)), 0, []
    for queries, keys in requests:
        for position in range(first + keys - queries, first + keys):
            leftmost = first if window_left < 0 else max(first, position - window_left)
            seen.append((slots >= leftmost) & (slots <= position))
        first += -(-keys // 16) * 16
    logits = torch.einsum("thd,khd->thk", q, k) * scale
    logits = (cap * (logits / cap).tanh() if cap else logits).masked_fill(
        ~torch.stack(seen)[:, None], -math.inf
    )
    lse = (
        logits.logsumexp(-1) if sinks is None else torch.logaddexp(logits.logsumexp(-1), sinks.cpu().double())
    )
    return torch.einsum("thk,khd->thd", (logits - lse[..., None]).exp().nan_to_num(0), v), lse


def assert_close(results, wanted):
    torch.testing.assert_close(results[0].cpu().double(), wanted[0], atol=4e-3, rtol=2e-3)
    torch.testing.assert_close(results[1].cpu().double(), wanted[1], atol=4e-3, rtol=0)


def normal(device, dtype, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(device).to(dtype)


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize(("dim", "stored"), [(128, FP8), (512, torch.float16)])
def test_paged(device, table_of, batch, dim, stored):
    requests, attention = BATCHES[batch], ck.PagedAttention(device)
    q = normal(device, stored, sum(n for n, _ in requests), 4, dim)
    k, v = normal(device, stored, 2, 10, 16, 2, dim)
    types = {"dtype": torch.float16, "q_dtype": stored, "kv_dtype": stored}
    attention.plan(table_of(*requests), q_heads=4, kv_heads=2, qk_dim=dim, kernel="sm80", **types)
    results = attention.run(q, k, v, q_scale=1.5, k_scale=0.7)
    assert_close(results, expected(q, k, v, requests, 1.5 * 0.7 * dim**-0.5))


@pytest.mark.parametrize(
    ("batch", "dims", "q_dtype", "kv_dtype"),
    [
        ("decode", (512, 64), FP8, FP8),
        ("prefill", (512, 64), torch.float16, FP8),
        ("decode", (512, 0), torch.float16, torch.float16),
        ("prefill", (256, 64), torch.float16, torch.float16),
    ],
)
def test_mla_and_its_append(device, table_of, batch, dims, q_dtype, kv_dtype):
    requests, attention, k_scale = BATCHES[batch], ck.MlaAttention(device), 0.3 if kv_dtype == FP8 else 1.0
    q = normal(device, q_dtype, sum(n for n, _ in requests), 5, sum(dims))
    rows, sinks = normal(device, torch.float16, 160, sum(dims)), normal(device, torch.float32, 5)
    cache = torch.zeros(10, 16, sum(dims), dtype=kv_dtype, device=device)
    ck.append_mla_slots(
        *rows.split(dims, -1), torch.arange(160, device=device), *cache.split(dims, -1), k_scale
    )
    assert torch.equal(cache.cpu().float().view(160, -1), (rows.cpu().float() / k_scale).to(kv_dtype).float())

    shape = {"heads": 5, "latent_dim": dims[0], "rope_dim": dims[1], "q_dtype": q_dtype, "kv_dtype": kv_dtype}
    options = {"window_left": 50, "logits_soft_cap": 4.0, "splits": 2}
    attention.plan(table_of(*requests), dtype=torch.float16, sm_scale=0.05, **shape, **options)
    results = attention.run(
        *q.split(dims, -1), *cache.split(dims, -1), sinks=sinks, q_scale=2.0, k_scale=k_scale
    )
    keys = cache.float()[:, :, None] * k_scale
    assert_close(results, expected(q, keys, keys[..., : dims[0]], requests, 0.1, 50, 4.0, sinks))


def test_the_smallest_tile_under_a_custom_mask(device, table_of, monkeypatch):
    def smallest(settings, *_):
        return [sm80.variant_of(sm80.SMALLEST_TILE, settings.operands, chip_of(device))]

    monkeypatch.setattr(routing, "candidates", smallest)
    q, (k, v) = normal(device, torch.float16, 9, 2, 512), normal(device, torch.float16, 2, 7, 16, 1, 512)
    behind, attention = torch.arange(91, 100)[:, None] - torch.arange(100), ck.PagedAttention(device)
    mask = ((behind >= 0) & (behind <= 50)).flatten()
    attention.plan(table_of((9, 100)), q_heads=2, kv_heads=1, qk_dim=512, dtype=q.dtype, custom_mask=mask)
    assert_close(attention.run(q, k, v), expected(q, k, v, [(9, 100)], 512**-0.5, window_left=50))


def test_errors(table_of):
    table, shape = table_of((1, 5)), {"heads": 2, "dtype": torch.bfloat16, "sm_scale": 0.1}
    with pytest.raises(ValueError, match="needs an fp8 cache"):
        ck.MlaAttention("cpu").plan(table, q_dtype=FP8, **shape)
    with pytest.raises(ValueError, match=r"\(latent_dim, rope_dim\) is \(512, 32\)"):
        ck.MlaAttention("cpu").plan(table, rope_dim=32, **shape)
