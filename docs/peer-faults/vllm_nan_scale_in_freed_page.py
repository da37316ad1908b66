"""vLLM's unified attention lets the V scales of keys left of the window reach the output.

Exits with status 1 if a NaN there does.
"""

import sys

import torch
from vllm.v1.attention.ops.triton_unified_attention import KVQuantMode, unified_attention

torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")  # a CPU needs TRITON_INTERPRET=1
keys, dim, page_size = 17, 64, 16  # with a window of one key, page 0 is free
q = torch.ones(1, 1, dim, dtype=torch.float16)
codes, out = torch.ones(2, page_size, 1, dim, dtype=torch.int8), torch.empty_like(q)
k_scales, v_scales = torch.ones(2, 2, page_size, 1)
v_scales[0] = torch.nan

unified_attention(
    q=q,
    k=codes,
    v=codes,
    out=out,
    cu_seqlens_q=torch.tensor([0, 1], dtype=torch.int32),
    max_seqlen_q=1,
    seqused_k=torch.tensor([keys], dtype=torch.int32),
    max_seqlen_k=keys,
    softmax_scale=dim**-0.5,
    causal=True,
    window_size=(0, 0),
    block_table=torch.tensor([[0, 1]], dtype=torch.int32),
    softcap=0,
    q_descale=None,
    k_descale=None,
    v_descale=None,
    kv_quant_mode=KVQuantMode.INT8_PER_TOKEN_HEAD,
    k_scale_cache=k_scales,
    v_scale_cache=v_scales,
)
print(f"the output is {float(out[0, 0, 0])}, expected 1")
sys.exit(not (out == 1).all())
