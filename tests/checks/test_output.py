import torch

import checksame
from checksame.problem import Case, Request
from checksame.running.runner import Runner

# One element is 2.7e-38: below fp32's normal range until v_scale is applied.
BARELY_NORMAL = Case(
    (Request(1, 8, id=26, prefix=8),),
    q_heads=24,
    kv_heads=12,
    dtype="bf16",
    sm_scale=1.0,
    fp8_cache=True,
    v_scale=2.5,
    values="sharp",
    seed=661,
)


@checksame.backend(fp8_cache=True)
def flushes_subnormals(batch):
    k, v = (x.float().repeat_interleave(2, dim=1) for x in batch.unpaged())
    weights = torch.einsum("mhd,nhd->mhn", batch.q.float(), k).softmax(-1)
    out = torch.einsum("mhn,nhd->mhd", weights, v)
    return (out.masked_fill(out.abs() < 2.0**-126, 0) * batch.v_scale).to(batch.dtype)


def test_flushing_to_zero_before_v_scale_is_no_fault():
    (result,) = Runner([flushes_subnormals], "cpu", strict=True).run(BARELY_NORMAL).results.values()
    assert (result.outcome, result.unconfirmed) == ("pass", False)
