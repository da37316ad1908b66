"""XQA on an fp8 cache loses part of a long sum. Exits with status 1 if the output is over 2% off."""

import sys

import torch
from flashinfer.decode import xqa_batch_decode_with_kv_cache

keys, q_heads, kv_heads, dim, page_size = 131072, 32, 8, 128, 16
torch.set_default_device("cuda")
torch.manual_seed(0)
q = torch.zeros(1, q_heads, dim, dtype=torch.bfloat16)  # all weights are equal, so the output is V's mean
k = torch.randn(keys // page_size, page_size, kv_heads, dim).to(torch.float8_e4m3fn)
v = (8 + torch.randn(k.shape)).to(torch.float8_e4m3fn)
table = torch.arange(len(k), dtype=torch.int32)[None]
lens, workspace = torch.tensor([keys], dtype=torch.int32), torch.zeros(128 << 20, dtype=torch.uint8)

got = float(xqa_batch_decode_with_kv_cache(q, (k, v), workspace, table, lens, keys).double().mean())
want = float(v.double().mean())
print(f"the output's mean is {got:.4f}, expected {want:.4f}")
sys.exit(abs(got / want - 1) > 0.02)
