"""Top-k MLA against a float64 reference that gathers, on caches that torch has packed."""

import math
from typing import NamedTuple

import pytest
import torch

import checksame_kernels as ck

FORMATS = [(576, None), (512, None), (576, "fp8_ds_mla"), (512, "fp8_v4")]


def pack(values, cache_format, exact=True):
    """Returns the stored `[pages, page_size, width]` and the values that it stands for."""
    if not cache_format:
        return values, values.double()
    pages, page_size, dim = values.shape
    groups = values[..., : dim - 64].float().unflatten(-1, (-1, 128 if cache_format == "fp8_ds_mla" else 64))
    scales = (groups.abs().amax(-1, keepdim=True) / 448).clamp(min=1e-4)
    scales = scales.log2().ceil().exp2() if exact or cache_format == "fp8_v4" else scales
    codes = (groups / scales).clamp(-448, 448).to(torch.float8_e4m3fn)
    rope = values[..., -64:].contiguous()
    decoded = torch.cat([(codes.float() * scales).flatten(-2).bfloat16(), rope], -1).double()
    codes, scales = codes.flatten(-2).view(torch.uint8), scales.squeeze(-1)
    if cache_format == "fp8_ds_mla":
        return torch.cat([codes, scales.view(torch.uint8), rope.view(torch.uint8)], -1), decoded
    exponents = torch.nn.functional.pad((scales.log2() + 127).round().to(torch.uint8), (0, 1))
    rows = torch.cat([codes, rope.view(torch.uint8)], -1)
    return torch.cat([rows.flatten(1), exponents.flatten(1)], 1).view(pages, page_size, 584), decoded


class Listed(NamedTuple):
    cache: torch.Tensor
    indices: torch.Tensor
    lens: torch.Tensor
    keys: torch.Tensor  # [tokens, top_k, dim], zeros where `live` is false
    live: torch.Tensor


def listed_pool(tokens, top_k, dim, cache_format, dtype, device, page_size=16):
    """Token 0 has a full list, token 1 an empty one, and the others have holes. Unlisted slots hold NaN."""
    pages = 2 * top_k // page_size + 1
    slots = pages * page_size
    values = torch.randn(pages, page_size, dim // 64, 64) * torch.rand(pages, page_size, dim // 64, 1).mul(2)
    indices = torch.randint(slots, (tokens, top_k), dtype=torch.int32)
    strays = torch.tensor([-1, -1, -(2**31), slots, 2**31 - 1], dtype=torch.int32)[indices % 5]
    indices[1:] = torch.where(torch.rand(tokens, top_k) < 0.2, strays, indices)[1:]
    indices[2:3, : top_k * 2 // 3] = -1
    lens = torch.randint(top_k + 1, (tokens,), dtype=torch.int32)
    lens[:3] = torch.tensor([top_k + 9, -3, top_k])[:tokens]
    live = (indices >= 0) & (indices < slots) & (torch.arange(top_k) < lens[:, None])
    values, named = values.view(slots, dim).to(dtype), torch.zeros(slots, dtype=torch.bool)
    named[indices[live].long()] = True
    values[~named] = math.nan
    cache, decoded = pack(values.view(pages, page_size, dim), cache_format, exact=False)
    keys = torch.where(live[..., None], decoded.view(slots, dim)[indices.long() % slots], 0)
    return Listed(cache.to(device), indices.to(device), lens.to(device), keys, live)


def check(results, q, pools, sm_scale, sinks=None):
    keys, live = torch.cat([pool.keys for pool in pools], 1), torch.cat([pool.live for pool in pools], 1)
    logits = (q.cpu().double() @ keys.mT * sm_scale).masked_fill(~live[:, None], -math.inf)
    lse = logits.logsumexp(-1)
    lse = lse if sinks is None else torch.logaddexp(lse, sinks.cpu().double())
    weights = (logits - lse[..., None]).exp().nan_to_num(0)
    error = (results[0].cpu().double() - weights @ keys[..., :512]).abs()
    assert (error <= 1.1 * torch.finfo(q.dtype).eps * (weights @ keys[..., :512].abs()) + 1e-7).all()
    torch.testing.assert_close(results[1].cpu().double(), lse, atol=2e-4, rtol=0)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("dim", "cache_format", "heads", "splits"),
    [
        (576, None, 70, 1),
        (576, None, 12, 2),
        (512, None, 5, 1),
        (576, "fp8_ds_mla", 40, 3),
        (512, "fp8_v4", 20, 1),
    ],
)
def test_two_pools_and_sinks(device, family, dim, cache_format, heads, splits):
    dtype = torch.float16 if (dim, cache_format) == (512, None) else torch.bfloat16
    tokens = 300 if device.type == "cuda" else 10 if heads <= 20 else 5  # so that blocks take several tickets
    pool = listed_pool(tokens, 200, dim, cache_format, dtype, device)
    extra = listed_pool(tokens, 70, dim, cache_format, dtype, device, page_size=6)
    q, sinks = torch.randn(tokens, heads, dim).to(device, dtype), torch.randn(heads).to(device)
    attention = ck.TopkMlaAttention(device, torch.full((80 << 20,), 255, dtype=torch.uint8, device=device))
    shape = {"heads": heads, "dtype": dtype, "dim": dim, "cache_format": cache_format, "sm_scale": 0.1}
    attention.plan(top_k=200, extra_top_k=70, splits=splits, kernel=family, **shape)
    extras = {"extra_cache": extra.cache, "extra_indices": extra.indices, "extra_lens": extra.lens}
    results = attention.run(q, *pool[:3], sinks=sinks, **extras)
    check(results, q, [pool, extra], 0.1, sinks)
    assert all(map(torch.equal, results, attention.run(q, *pool[:3], sinks=sinks, **extras)))


@pytest.mark.parametrize("rise", [1.5, 5.0, 12.0])
def test_logits_that_rise_from_step_to_step(device, family, rise):
    """A kernel that kept a row's first peak would overflow fp16 weights, in one step or over several."""
    keys, q = torch.randn(1, 512, 512).half(), torch.zeros(1, 33, 512).half()
    keys[..., 0], q[..., 0] = torch.arange(512) // 64, rise
    indices = torch.arange(512, dtype=torch.int32, device=device)[None]
    pool = Listed(keys.to(device), indices, None, keys.double(), torch.ones(1, 512, dtype=torch.bool))
    attention = ck.TopkMlaAttention(device)
    attention.plan(heads=33, top_k=512, dim=512, dtype=q.dtype, sm_scale=1.0, splits=1, kernel=family)
    check(attention.run(q.to(device), *pool[:3]), q, [pool], 1.0)


def test_a_graph_serves_new_lists(device, family):
    pool = listed_pool(4, 130, 576, "fp8_ds_mla", torch.bfloat16, device)
    q, attention = torch.randn(4, 40, 576).to(device, torch.bfloat16), ck.TopkMlaAttention(device)
    attention.plan(
        heads=40, top_k=130, dtype=q.dtype, sm_scale=0.1, cache_format="fp8_ds_mla", splits=2, kernel=family
    )
    indices, lens = torch.full_like(pool.indices, -1), torch.zeros_like(pool.lens)
    out, lse = attention.run(q, pool.cache[:, :, None], indices[:, None], lens)
    assert not out.any()
    assert lse.isneginf().all()
    graph = torch.cuda.CUDAGraph() if device.type == "cuda" else ck.EmulatedGraph()
    with torch.cuda.graph(graph) if device.type == "cuda" else graph:
        attention.run(q, pool.cache, indices, lens, out=out, lse=lse)
    indices.copy_(pool.indices), lens.copy_(pool.lens)
    graph.replay()
    check((out, lse), q, [pool], 0.1)


@pytest.mark.parametrize(("dim", "cache_format"), FORMATS[2:])
def test_the_append_writes_the_formats_bytes(device, dim, cache_format):
    values = (torch.randn(3, 6, dim) * torch.logspace(-6, 5, 18).view(3, 6, 1)).bfloat16()
    values[0, 0], values[0, 1, 0] = 0, -448
    wanted, slots = pack(values, cache_format)[0], torch.randperm(18)
    rows = torch.cat([values.view(18, dim)[slots], values[2, :2]]).to(device)
    cache = torch.full((4, *wanted.shape[1:]), 7, dtype=torch.uint8, device=device)
    mapping = torch.cat([slots, torch.tensor([-1, 18])]).to(device)
    ck.append_mla_packed(rows[:, :-64], rows[:, -64:], mapping, cache[:3], cache_format)
    assert torch.equal(cache[:3].cpu(), wanted)
    assert (cache[3] == 7).all()


def planned(device, **changes):
    attention = ck.TopkMlaAttention(device)
    shape = {"heads": 4, "top_k": 8, "dtype": torch.bfloat16, "sm_scale": 0.1, "cache_format": "fp8_v4"}
    attention.plan(**shape | changes)
    q, cache = torch.randn(3, 4, 512).bfloat16(), pack(torch.randn(2, 4, 512).bfloat16(), "fp8_v4")[0]
    inputs = {"q": q, "cache": cache, "indices": torch.randint(8, (3, 8), dtype=torch.int32)}
    return attention, {name: tensor.to(device) for name, tensor in inputs.items()}


def test_operators_and_compilation(device):
    attention, inputs = planned(device)
    q, cache, indices = inputs.values()
    appended = (
        q[:, 0, :448].clone(),
        q[:, 0, 448:].clone(),
        torch.tensor([5, -1, 0], device=device),
        cache,
        "fp8_v4",
    )
    attending = (attention._handle, q, cache, indices, *[None] * 5, *attention.run(**inputs))
    for name, arguments in (("append_mla_packed", appended), ("topk_mla_attention", attending)):
        assert set(torch.library.opcheck(getattr(torch.ops.checksame, name).default, arguments).values()) == {
            "SUCCESS"
        }

    def layer(q, cache):
        ck.append_mla_packed(*appended[:3], cache, "fp8_v4")
        return attention.run(q, cache, indices)

    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    assert all(map(torch.equal, compiled(q, cache.clone()), layer(q, cache.clone())))


def zeros(*shape, dtype=torch.uint8):
    return torch.zeros(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cache": zeros(2, 4, 656)}, r"cache has shape \[2, 4, 656\]; expected .*bytes of fp8_v4=584"),
        ({"cache": zeros(2, 4, 584, dtype=torch.bfloat16)}, "the dtype of cache is torch.bfloat16"),
        ({"cache": zeros(2, 3, 584)}, "each page must begin at a multiple of 16 bytes"),
        ({"cache": zeros(2, 4, 600)[..., :584]}, "a page of fp8_v4 is dense"),
        (
            {"indices": zeros(3, 8, dtype=torch.int64)},
            "the dtype of indices is torch.int64; expected torch.int32",
        ),
        ({"indices": [[0] * 8] * 3}, "indices is a list; expected a tensor"),
        ({"indices": zeros(2, 8, dtype=torch.int32)}, r"expected \[tokens=3, top_k=8\]"),
        ({"indices": zeros(8, 3, dtype=torch.int32).T}, "its last axis must be dense"),
        ({"lens": zeros(3, dtype=torch.int64)}, "the dtype of lens is torch.int64"),
        ({"extra_cache": zeros(2, 4, 584)}, "the plan's extra_top_k is 0"),
        ({"q": None}, "q is a NoneType; expected a tensor"),
    ],
)
def test_bad_arguments_of_run(changes, message):
    attention, inputs = planned("cpu")
    attention.run(**inputs)  # so that a prepared launch is there to be mistaken
    with pytest.raises(ValueError, match=message):
        attention.run(**inputs | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dtype": torch.float16}, "dtype, with the cache_format fp8_v4, is torch.float16"),
        ({"dim": 576}, "dim, with the cache_format fp8_v4, is 576; expected 512"),
        ({"cache_format": "fp8"}, "cache_format is 'fp8'; expected None or 'fp8_ds_mla'"),
        ({"top_k": -1}, "top_k is -1"),
        ({"kernel": "sm90", "sm_scale": -1.0}, "need a positive sm_scale"),
    ],
)
def test_bad_arguments_of_plan(changes, message):
    with pytest.raises(ValueError, match=message):
        planned("cpu", **changes)
