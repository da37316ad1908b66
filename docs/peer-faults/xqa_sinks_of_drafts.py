"""XQA gives draft tokens past its first 32 (token, head) rows the wrong sinks. Exits with status 1 if so."""

import sys

import torch
from flashinfer.decode import xqa_batch_decode_with_kv_cache

queries, heads, dim, page_size = 8, 5, 128, 16  # 40 rows under one KV head
torch.set_default_device("cuda")
q = torch.zeros(queries, heads, dim, dtype=torch.bfloat16)  # all scores are 0
k = torch.zeros(1, page_size, 1, dim, dtype=torch.bfloat16)
v, sinks = torch.ones_like(k), torch.arange(heads, dtype=torch.float32)
table, lens = torch.zeros(1, 1, dtype=torch.int32), torch.tensor([page_size], dtype=torch.int32)
sees_all = torch.full((1, queries, 1), 2**queries - 1, dtype=torch.int32).view(torch.uint16)
workspace = torch.zeros(128 << 20, dtype=torch.uint8)

out = xqa_batch_decode_with_kv_cache(
    q, (k, v), workspace, table, lens, page_size, sinks=sinks, q_len_per_req=queries, mask=sees_all
)
got, want = out.view(queries, heads, dim)[..., 0].float(), page_size / (page_size + sinks.exp())
print(f"every token should give {want.tolist()}\nthe first gives {got[0].tolist()}\nthe last {got[-1].tolist()}")
sys.exit(not ((got - want).abs() < 0.01).all())
