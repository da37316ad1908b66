"""torch's scaled_dot_product_attention, request by request, on K and V read back from the cache."""

import warnings
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

from checksame.backends.adapters.common import ANY_LENGTHS, EVERY_MASK, require_gpu
from checksame.backends.protocol import CACHE_FORMATS, Contract, Unavailable, Unsupported
from checksame.problem import Batch

_KERNELS = {"math": SDPBackend.MATH, "fa2": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}
_MOST_SCORES = 2**26  # that the math path holds at once


class TorchSdpa:
    version = str(torch.__version__)

    def __init__(self, device: torch.device, kernel: str = "math") -> None:
        if kernel != "math":
            require_gpu(device)
        if kernel == "cudnn" and not torch.backends.cudnn.is_available():
            raise Unavailable("this torch has no cuDNN")
        self.contract, self._kernel = self.declare(kernel), kernel

    @staticmethod
    def declare(kernel: str = "math") -> Contract:
        if kernel != "math":
            dims = range(8, 257, 8)
            return Contract(head_dims=dims, no_queries=True, hnd=True, same_bits=("rerun", "pages"))
        return Contract(
            dtypes=("fp16", "bf16", "fp32"),
            head_dims=(*range(1, 513), (192, 128)),
            **ANY_LENGTHS,
            idle_batches=True,
            mla=True,
            **EVERY_MASK,
            alibi=True,
            fp8_cache=True,
            fp8_query=True,
            cache_formats=CACHE_FORMATS,
            top_k=True,
            extra_pool=True,
            mla_dims=((576, 512), (512, 512), (320, 256)),
            mla_options=("fp8_cache", "sinks", "window"),
            sinks=True,
            hnd=True,
            pointers=True,
            same_bits=("rerun", "pages"),
        )

    def run(self, batch: Batch) -> Tensor:
        k, v = batch.unpaged()
        out = torch.zeros(batch.out_shape, dtype=batch.dtype, device=batch.device)
        attend = _attend_in_fp32 if self._kernel == "math" else self._attend_fused
        with sdpa_kernel(_KERNELS[self._kernel]):
            spans = zip(_spans(batch.case.qo_lens), _spans(batch.case.kv_lens), strict=True)
            for request, (rows, keys) in enumerate(spans):
                if rows.stop > rows.start and keys.stop > keys.start:
                    attend(batch, request, batch.q[rows], k[keys], v[keys], out[rows])
        return out

    def _attend_fused(self, batch: Batch, request: int, q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> None:
        queries, keys = len(q), len(k)
        square = batch.causal and queries == keys  # is_causal aligns top-left, so it serves no other shape
        mask = None
        if batch.causal and 1 < queries < keys:
            mask = _lower_right(queries, keys) if self._kernel == "fa2" else batch.mask(request)
        k, v = (x.repeat_interleave(batch.case.group, dim=1) for x in (k, v))
        q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # a refusal warns once for each kernel that is switched off
                result = scaled_dot_product_attention(q, k, v, mask, is_causal=square, scale=batch.sm_scale)
        except RuntimeError as error:
            if "No available kernel" in str(error):
                raise Unsupported(
                    f"torch refuses {queries} queries over {keys} keys of dim {q.shape[3]}"
                ) from error
            raise
        out.copy_(result[0].transpose(0, 1))


def _attend_in_fp32(batch: Batch, request: int, q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> None:
    """Run SDPA's math path in fp32. A group's heads are folded into the rows, to avoid repeating K and V."""
    keys, group = len(k), batch.case.group
    visible = batch.mask(request)
    seen = visible.any(0).nonzero().flatten()  # the slots of the others may hold NaN
    k, v = (
        (x.float()[seen] * scale).transpose(0, 1) for x, scale in ((k, batch.k_scale), (v, batch.v_scale))
    )
    if batch.sinks is not None:  # a key of zeros, whose bias is the sink
        k, v = (pad(x, (0, 0, 0, 1)) for x in (k, v))
    step = max(1, _MOST_SCORES // (batch.q_heads * max(1, len(seen))))
    for rows in visible.any(1).nonzero().flatten().split(step):  # the others stay 0
        folded = (q.float()[rows] * batch.q_scale).unflatten(1, (-1, group)).transpose(0, 1).flatten(1, 2)
        bias = torch.where(visible[rows][:, None, seen], 0.0, -torch.inf).expand(len(k), -1, group, -1)
        if batch.alibi_slopes is not None:
            distance = (rows[:, None] + (keys - len(q)) - seen).abs()
            bias = bias - batch.alibi_slopes.view(-1, 1, group, 1) * distance[:, None]
        if batch.sinks is not None:
            bias = torch.cat([bias, batch.sinks.view(-1, 1, group, 1).expand(-1, len(rows), -1, -1)], dim=-1)
        mask = bias.flatten(1, 2)
        result = scaled_dot_product_attention(folded, k, v, mask, scale=batch.sm_scale)
        out[rows] = result.unflatten(1, (-1, group)).transpose(0, 1).flatten(1, 2).to(out.dtype)


def _lower_right(queries: int, keys: int) -> Tensor:
    from torch.nn.attention.bias import causal_lower_right  # a slow import: it loads torch's compiler

    return causal_lower_right(queries, keys)


def _spans(lengths: tuple[int, ...]) -> list[slice]:
    return [slice(*ends) for ends in pairwise(accumulate(lengths, initial=0))]
