"""FlashMLA's fp8 decode shows later keys to a long causal prefill. Exits with status 1 if it does."""

import sys

import torch
import vllm._flashmla_extension_C  # noqa: F401  (registers the operators)

queries, keys, heads, page_size = 161, 3065, 2, 64
torch.set_default_device("cuda")
rows = torch.zeros(-(-keys // page_size) * page_size, 576)
rows[keys - queries + 1 :, 0] = 1  # marks the keys that query 0 must not see
cache = rows.view(-1, page_size, 1, 576).to(torch.float8_e4m3fn)
q = torch.zeros(1, queries, heads, 576).to(torch.float8_e4m3fn)
table, lens = torch.arange(len(cache), dtype=torch.int32)[None], torch.tensor([keys], dtype=torch.int32)

ops, one = torch.ops._flashmla_extension_C, torch.ones(1)
schedule = ops.get_mla_decoding_metadata_dense_fp8(lens, queries * heads, 1)
out, lse = ops.fwd_kvcache_mla_fp8(q, cache, 512, lens, table, 1.0, True, *schedule, one, one)
print(f"query 0 saw {float(lse[0, 0, 0].exp()):.0f} keys, expected {keys - queries + 1}")
sys.exit(bool(out[0, 0, 0, 0] != 0))
