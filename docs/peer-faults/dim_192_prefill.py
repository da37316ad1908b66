#!/usr/bin/env python3
# Written by checksame. Exits with status 1 if the result is further from float64 attention than rounding allows.
#
# flashinfer-fa2: causal, 65 queries, 65 keys, 1/1 heads, dim 192, page 16, fp16, unused zeros
# run raised RuntimeError: Error in function 'BatchPrefillWithPagedKVCacheDispatched' at flashinfer/attention/prefill.cuh:5355: FlashInfer Internal Error: Invalid configuration : NUM_MMA_Q=2 NUM_MMA_D_QK=12 NUM_MMA_D_VO=12 NUM_MMA_KV=4 NUM_WARPS_Q=4 NUM_WARPS_KV=1
import math
import sys
import zlib
from itertools import accumulate

import torch

device = "cuda" if torch.cuda.is_available() else "cpu"
dtype = torch.float16
kv_dtype = dtype
qo_lens, kv_lens = [65], [65]
pages = [range(0, 5, 1)]  # of each request
q_heads, kv_heads, qk_dim, v_dim = 1, 1, 192, 192
page_size, pool_pages, layout = 16, 6, "NHD"
causal, sm_scale, window_left, soft_cap = True, 0.07216878364870322, -1, 0.0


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


ids = [0]
q = normals("q", [(i, p) for i, m, n in zip(ids, qo_lens, kv_lens) for p in range(n - m, n)], q_heads, qk_dim)
keys = [(i, p) for i, n in zip(ids, kv_lens) for p in range(n)]
k = normals("k", keys, kv_heads, qk_dim)
v = normals("v", keys, kv_heads, v_dim)
q, k, v = q.to(device, dtype), k.to(device, kv_dtype), v.to(device, kv_dtype)


# The paged cache, and what lies in memory that no request owns.
def unused(dtype, *shape):
    return torch.full(shape, 0.0, device=device).to(dtype)


pools = [unused(kv_dtype, pool_pages, *page) for page in [(16, 1, 192), (16, 1, 192)]]
page = torch.tensor([own[p // page_size] for own, n in zip(pages, kv_lens) for p in range(n)]).long()
slot = torch.tensor([p % page_size for n in kv_lens for p in range(n)]).long()
kv_cache = tuple(pools)
k_cache, v_cache = kv_cache
k_cache[page, slot], v_cache[page, slot] = k, v


def int32(numbers):
    return torch.tensor(numbers, dtype=torch.int32, device=device)


qo_indptr = int32([0, *accumulate(qo_lens)])
kv_indptr, kv_indices = int32([0, *accumulate(map(len, pages))]), int32([p for own in pages for p in own])
kv_last_page_len = int32([n and (n - 1) % page_size + 1 for n in kv_lens])
out = torch.full((len(q), q_heads, v_dim), math.nan, device=device).to(dtype)


# The call.
import flashinfer

workspace = torch.zeros(512 << 20, dtype=torch.uint8, device=device)
wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, kv_layout=layout, backend="fa2")
wrapper.plan(
    qo_indptr.cpu(), kv_indptr.cpu(), kv_indices, kv_last_page_len.cpu(), q_heads, kv_heads, qk_dim, page_size,
    head_dim_vo=v_dim, causal=causal,
    sm_scale=sm_scale, window_left=window_left, logits_soft_cap=soft_cap, q_data_type=dtype, kv_data_type=kv_dtype,
)


def run(out):
    return wrapper.run(q, kv_cache, out=out, return_lse=True)


# Float64 attention. Query j of m is at position n - m + j.
def top(x):
    return x.amax(1, keepdim=True) if x.numel() else x.sum(1, keepdim=True)


def exact(q, k, v):
    """One head of one request: the output and the LSE, and how far rounding may move each."""
    key, row = torch.arange(len(k), device=device), torch.arange(len(k) - len(q), len(k), device=device)
    seen = key <= row[:, None]
    q_size, k_size = q.abs(), k.abs()
    scores = sm_scale * q @ k.T
    lse = scores.masked_fill(~seen, -math.inf).logsumexp(1, keepdim=True)
    p = (scores - lse).exp().masked_fill(~seen, 0)
    o, l1 = p @ v, p @ v.abs()

    u, tiny = torch.finfo(dtype).eps / 2, torch.finfo(dtype).tiny * torch.finfo(dtype).eps
    size = sm_scale * (p @ k_size * q_size).sum(1, keepdim=True)
    summing = 2**-23 * (8 + seen.sum(1, keepdim=True) / 16)
    lost = p.clamp(max=max(tiny / 2, 2**-126) * top(p))  # to underflow
    moved = 2**-20 * size + lost.sum(1, keepdim=True)  # by fp32 scores
    bound = u * (o.abs() + 3 * l1)  # 16-bit weights, partial results and output
    spread = (6 * u * p) ** 2  # with random V, roundings partly cancel
    bound = bound.minimum(3 * u * o.abs() + (spread @ v**2).sqrt())
    bound += (2**-20 * size + summing) * l1 + lost @ v.abs() + moved * o.abs() + 2 * tiny
    lse_bound = 2**-20 * (1 + lse.nan_to_num(neginf=0).abs())
    if len(k):
        lse_bound += moved + summing + u
        lse_bound += (qk_dim / 16 - 8) * 2**-23 * size  # each tensor-core product truncates the score
    return o, bound.clamp(min=2**-126), lse, lse_bound


truth = []
for qs, ks, vs in zip(q.double().split(qo_lens), k.double().split(kv_lens), v.double().split(kv_lens)):
    group = q_heads // kv_heads
    heads = [exact(qs[:, h], ks[:, h // group], vs[:, h // group]) for h in range(q_heads)]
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
        if lse is not None and is_wrong("LSE", lse * math.log(2), want_lse, lse_bound):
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
