#!/usr/bin/env python3
# Written by checksame. Exits with status 1 if the result is further from float64 attention than rounding allows.
#
# flash-attn: causal, 1 query, 1 key, 1/1 heads, dim 64, page 16, fp16, sinks, unused zeros, values level
# lse: the LSE is wrong in row 0 of request 0: 1 of 1 element
# worst at request 0, row 0, head 0: inf, expected 0.206055 within 0.00049
# unexplained: the output is right, and no hypothesis gives this LSE
import math
import sys
import zlib
from itertools import accumulate

import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
dtype = torch.float16
kv_dtype = dtype
qo_lens, kv_lens = [1], [1]
pages = [[0]]  # of each request
q_heads, kv_heads, qk_dim, v_dim = 1, 1, 64, 64
page_size, pool_pages, layout = 16, 2, "NHD"
causal, sm_scale, window_left, soft_cap = True, 0.125, -1, 0.0


# The values: hashed from their places, so that they are the same on every machine.
def mix(x):
    x = (x % 2**64 ^ x % 2**64 >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def hashes(seed, label, places):
    words = [mix(seed) + zlib.crc32(label.encode())] * len(places)
    for axis in zip(*places):
        words = [mix(mix(word) + x) for word, x in zip(words, axis)]
    return torch.tensor([word >> 32 for word in words], dtype=torch.int64).int()


def normals(label, places, heads, dim, seed=0):
    columns = hashes(0, "column", [(h, c) for h in range(heads) for c in range(dim)]).view(heads, dim)
    x = (hashes(seed, label, places)[:, None, None] ^ columns) * -1640531535
    x = (x ^ x >> 15) * -2048144789 >> 16 & 0xFFFF
    return ((torch.special.ndtri((x.double() + 0.5) / 2**16) * 2**16).round() / 2**16).float()


ids = [5]
q = normals("q", [(i, p) for i, m, n in zip(ids, qo_lens, kv_lens) for p in range(n - m, n)], q_heads, qk_dim)
keys = [(i, p) for i, n in zip(ids, kv_lens) for p in range(n)]
k = normals("k", keys, kv_heads, qk_dim)
v = normals("v", keys, kv_heads, v_dim)
mark = torch.cat([torch.arange(n) - (n - 8192) for n in kv_lens])
q[..., :-1] = 0
q[..., -1] *= 96
k[..., -1] = 128
mark = ((mark + mark // v_dim * 37) % v_dim).masked_fill((mark < 0) | (mark >= 8192), -1)
v[:] = (mark[:, None, None] == torch.arange(v_dim)) * 64  # a channel shows the weight of the keys that it marks
q, k, v = q.to(device, dtype), k.to(device, kv_dtype), v.to(device, kv_dtype)
sinks = (normals("sinks", [(0,)], q_heads, 1).view(-1) * 2 + 2).bfloat16().float().to(device)


# The paged cache, and what lies in memory that no request owns.
def unused(dtype, *shape):
    return torch.full(shape, 0.0, device=device).to(dtype)


pools = [unused(kv_dtype, pool_pages, *page) for page in [(16, 1, 64), (16, 1, 64)]]
page = torch.tensor([own[p // page_size] for own, n in zip(pages, kv_lens) for p in range(n)]).long()
slot = torch.tensor([p % page_size for n in kv_lens for p in range(n)]).long()
kv_cache = tuple(pools)
k_cache, v_cache = kv_cache
k_cache[page, slot], v_cache[page, slot] = k, v


def int32(numbers):
    return torch.tensor(numbers, dtype=torch.int32, device=device)


qo_indptr = int32([0, *accumulate(qo_lens)])
block_table = int32([[*own] + [pool_pages - 1] * (max(1, *map(len, pages)) - len(own)) for own in pages])
out = torch.full((len(q), q_heads, v_dim), math.nan, device=device).to(dtype)


# The call.
import vllm.vllm_flash_attn as fa

options = dict(
    cu_seqlens_q=qo_indptr, max_seqlen_q=max(qo_lens), max_seqlen_k=max(1, *kv_lens), causal=causal,
    window_size=(window_left, -1), num_splits=0,
)
options["scheduler_metadata"] = fa.get_scheduler_metadata(
    batch_size=len(kv_lens), num_heads_q=q_heads, num_heads_kv=kv_heads, headdim=qk_dim, headdim_v=v_dim,
    cache_seqlens=int32(kv_lens), qkv_dtype=dtype, page_size=page_size, has_softcap=soft_cap > 0, **options,
)


def run(out):
    out, lse, *_ = fa.flash_attn_varlen_func(
        q=q,
        k=k_cache, v=v_cache, block_table=block_table,
        seqused_k=int32(kv_lens),
        s_aux=sinks.bfloat16(),
        return_softmax_lse=True, fa_version=3,
        softmax_scale=sm_scale, softcap=soft_cap, out=out, **options,
    )
    return out, lse.T


# Float64 attention. Query j of m is at position n - m + j.
def top(x):
    return x.amax(1, keepdim=True) if x.numel() else x.sum(1, keepdim=True)


def exact(q, k, v, sink):
    """One head of one request: the output and the LSE, and how far rounding may move each."""
    key, row = torch.arange(len(k), device=device), torch.arange(len(k) - len(q), len(k), device=device)
    seen = key <= row[:, None]
    q_size, k_size = q.abs(), k.abs()
    scores = sm_scale * q @ k.T
    lse = scores.masked_fill(~seen, -math.inf).logsumexp(1, keepdim=True).logaddexp(sink)
    p = (scores - lse).exp().masked_fill(~seen, 0)
    o, l1 = p @ v, p @ v.abs()

    u, tiny = torch.finfo(dtype).eps / 2, torch.finfo(dtype).tiny * torch.finfo(dtype).eps
    size = sm_scale * (p @ k_size * q_size).sum(1, keepdim=True) + (sink - lse).exp() * sink.abs()
    summing = 2**-23 * (8 + seen.sum(1, keepdim=True) / 16)
    lost = p.clamp(max=max(tiny / 2, 2**-126) * top(p).maximum((sink - lse).exp()))  # to underflow
    moved = 2**-20 * size + lost.sum(1, keepdim=True)  # by fp32 scores
    bound = u * (o.abs() + 3 * l1)  # 16-bit weights, partial results and output
    bound += (2**-20 * size + summing) * l1 + lost @ v.abs() + moved * o.abs() + 2 * tiny
    lse_bound = moved + summing + u + 2**-20 * (1 + lse.nan_to_num(neginf=0).abs())
    lse_bound[~seen.any(1)] = math.nan  # not judged
    return o, bound.clamp(min=2**-126), lse, lse_bound


truth = []
for qs, ks, vs in zip(q.double().split(qo_lens), k.double().split(kv_lens), v.double().split(kv_lens)):
    group = q_heads // kv_heads
    heads = [exact(qs[:, h], ks[:, h // group], vs[:, h // group], sinks[h].double()) for h in range(q_heads)]
    truth.append([torch.stack(part, dim=1) for part in zip(*heads)])
want, bound, want_lse, lse_bound = map(torch.cat, zip(*truth))


def is_wrong(what, got, want, bound):
    got = got.to(device).float().view_as(want)
    share = ((got - want).abs().nan_to_num(math.inf, math.inf).masked_fill(got == want, 0) / bound).nan_to_num(0)
    rows = (share > 1).flatten(1).any(1).nonzero().flatten().tolist()
    if rows:
        at = tuple(int(i) for i in torch.unravel_index(share.argmax().cpu(), share.shape))
        print(f"the {what} is wrong in {len(rows)} of {len(got)} rows, from {rows[0]} to {rows[-1]}")
        print(f"row, head, channel {at}: {got[at]:.6g}, expected {want[at]:.6g} within {bound[at]:.2g}")
    return bool(rows)


def main():
    for attempt in range(20):  # a race may not show at once
        got, lse = run(out.clone())
        if is_wrong("output", got, want, bound):
            return 1
        if lse is not None and is_wrong("LSE", lse, want_lse, lse_bound):
            return 1
        if attempt == 0:
            first = got.float().nan_to_num()
        elif not torch.equal(got.float().nan_to_num(), first):
            print("a second run gives other bits")
            return 1
    print("the result is right")
    return 0


if __name__ == "__main__":
    sys.exit(main())
