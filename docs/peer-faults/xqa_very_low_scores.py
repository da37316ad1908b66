"""XQA gives NaN for a row whose scores all lie below -1e5. Exits with status 1 if so."""

import sys

import torch
from flashinfer.decode import xqa_batch_decode_with_kv_cache

torch.set_default_device("cuda")
q = torch.full((1, 4, 128), -32, dtype=torch.bfloat16)
k = torch.full((1, 16, 1, 128), 32, dtype=torch.bfloat16)  # at the default scale of 1, a score of -131,072
v = torch.ones_like(k)
table, lens = torch.zeros(1, 1, dtype=torch.int32), torch.ones(1, dtype=torch.int32)

out = xqa_batch_decode_with_kv_cache(q, (k, v), torch.zeros(128 << 20, dtype=torch.uint8), table, lens, 1)
print(f"the output is {float(out[0, 0, 0])}, expected the only key's V, which is 1")
sys.exit(not (out == 1).all())
