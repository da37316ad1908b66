#!/usr/bin/env python3
# Written by checksame. Exits with status 1 if the result differs from float64 attention beyond rounding.
# The inputs, the expected values and their bounds are in the .pt.xz file of the same name.
#
# vllm-unified (vllm 0.35.0): causal, 1 query, 2 keys, 1/1 heads, dim 64, page 16, fp16, window_left 0, unused zeros, spans [[[0, 1]]]
# the output is wrong in row 0 of request 0: 64 of 64 elements
# worst at request 0, row 0, head 0, channel 39: -0.00432587, expected 0.267434 within 0.00054, 505 times the bound
# row 0 of request 0: reproduced within the bound by a kernel that counts keys in the softmax sum, but takes their V as 0
# in a key census, row 0 lacks the V of 0, among its keys 0..1
# trigger: ordinary values; q, K and V are standard normal

from __future__ import annotations

import math
from functools import cache
from importlib import import_module
from typing import Any, cast

import torch
from torch import Tensor

_SEGMENTS, _FULL_GRID = 16, 128  # the server's: it splits the keys in 16 where a launch has fewer programs


@cache
def scalar(value: float, device: torch.device) -> Tensor:
    return torch.tensor(value, dtype=torch.float32, device=device)


def scales_by_slot(batch: Batch) -> list[Tensor]:
    """Return the scales of K and of V as views [pages, page_size, kv_heads], whatever the layout."""
    scales = (cast(Tensor, batch.k_scales), cast(Tensor, batch.v_scales))
    return [x.transpose(1, 2) if batch.layout == "HND" else x for x in scales]


class UnifiedCall:
    MODULE = "vllm.v1.attention.ops.triton_unified_attention"

    def __init__(self, split: bool) -> None:
        self.module, self.split = import_module(self.MODULE), split
        self.function = self.module.unified_attention

    def run(self, batch: Batch, out: Tensor) -> tuple[Tensor, None]:
        """Return the output. It gives no LSE."""
        k, v = (x.transpose(1, 2) if batch.layout == "HND" else x for x in (batch.k_cache, batch.v_cache))
        arguments = {
            "q": batch.q,
            "k": k,  # [pages, page_size, kv_heads, dim]
            "v": v,
            "out": out,
            "cu_seqlens_q": batch.qo_indptr,
            "max_seqlen_q": batch.max_qo_len,
            "seqused_k": batch.kv_lens,
            "max_seqlen_k": batch.max_kv_len,
            "block_table": batch.block_table,
            "softmax_scale": batch.sm_scale,
            "softcap": float(batch.logits_soft_cap),
            "sinks": batch.sinks,
            "alibi_slopes": batch.alibi_slopes,
            **self._masks(batch),
            **self._formats(batch),
            **(self._split_buffers(batch) if self.split else {}),
        }
        if batch.tree_parents is None:
            self.function(**arguments)
        else:
            self._run_trees(batch, arguments)
        return out, None

    def _masks(self, batch: Batch) -> dict[str, Any]:
        left = batch.window_left
        masks = {"causal": batch.causal, "window_size": (left, min(left, 0) if batch.causal else left)}
        if batch.chunk_size:  # the window's width then is the chunk's
            masks.update(window_size=(batch.chunk_size - 1, 0), chunk_lookback=0)
        if batch.spans is not None:
            masks.update(mm_prefix_range=batch.spans)
        if batch.clamp_spans:
            masks.update(mm_prefix_clamp_sliding_window=True)
        return masks

    def _formats(self, batch: Batch) -> dict[str, Any]:
        formats: dict[str, Any] = {
            "q_descale": scalar(batch.q_scale, batch.device) if batch.case.fp8_query else None,
            "k_descale": scalar(batch.k_scale, batch.device),
            "v_descale": scalar(batch.v_scale, batch.device),
        }
        if batch.case.fp8_cache:
            formats["kv_quant_mode"] = self.module.KVQuantMode.FP8_PER_TENSOR
        if batch.case.cache_format:  # a scale for each token and head
            formats["kv_quant_mode"] = self.module.KVQuantMode[batch.case.cache_format.upper()]
            formats["k_scale_cache"], formats["v_scale_cache"] = scales_by_slot(batch)
        if batch.case.fp8_out:  # vLLM divides by it
            formats["output_scale"] = scalar(1 / batch.out_scale, batch.device)
        return formats

    def _split_buffers(self, batch: Batch) -> dict[str, Any]:
        """Return the buffers with which the launcher splits the keys of small decode and draft batches."""
        if batch.case.splits == 1 or batch.max_qo_len > 8:
            return {}
        segments = 1 << (batch.case.splits - 1).bit_length() if batch.case.splits else _SEGMENTS
        shape, padded_dim = (*batch.q.shape[:2], segments), 1 << (batch.qk_dim - 1).bit_length()
        return {
            "seq_threshold_3D": 2**30 if batch.case.splits else _FULL_GRID // batch.kv_heads,
            "num_par_softmax_segments": segments,
            "softmax_segm_output": torch.empty(*shape, padded_dim, device=batch.device),
            "softmax_segm_max": torch.empty(shape, device=batch.device),
            "softmax_segm_expsum": torch.empty(shape, device=batch.device),
        }

    def _run_trees(self, batch: Batch, arguments: dict[str, Any]) -> None:
        """Run each request alone: a tree is a bias among the queries, which a call's requests share."""
        starts = batch.host.qo_indptr.tolist()
        for i, queries in enumerate(batch.case.qo_lens):
            if not queries:
                continue
            side = queries // 16 * 16 + 32  # the kernel reads the rows of whole tiles
            bias = torch.zeros(side, side, device=batch.device)
            bias[:queries, :queries].masked_fill_(~batch.mask(i)[:, -queries:], -math.inf)
            own = {name: arguments[name][starts[i] : starts[i + 1]] for name in ("q", "out")}
            own |= {name: arguments[name][i : i + 1].clone() for name in ("seqused_k", "block_table")}
            own |= {"cu_seqlens_q": batch.qo_indptr[i : i + 2] - starts[i], "qq_bias": bias}
            self.function(**{**arguments, **own})



import inspect
import io
import lzma
import math
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor


def load(data: bytes, device: torch.device) -> Any:
    """Rebuild the saved objects. Tensors keep their strides, and views still share their memory."""
    saved = torch.load(io.BytesIO(lzma.decompress(data)), weights_only=True)
    memory = [torch.empty(size, dtype=torch.uint8, device=device) for size in saved["sizes"]]
    for index, start, part in saved["parts"]:  # a vast pool is saved without its unused middle
        memory[index][start : start + len(part)] = part

    def build(kind: str, *items: Any) -> Any:
        if kind == "tensor":
            index, dtype, shape, stride, offset = items
            return memory[index].view(dtype).as_strided(shape, stride, offset)
        if kind == "object":
            return SimpleNamespace(**{name: build(*item) for name, item in items})
        if kind == "method":
            result = build(*items[0])
            return lambda: result
        if kind == "masks":  # for each request [heads, queries, keys], or one mask for all heads
            masks = [build(*item) for item in items]
            return lambda request, head=0: masks[request][head % len(masks[request])]
        if kind == "addresses":
            return torch.tensor([build(*item).data_ptr() for item in items], dtype=torch.int64, device=device)
        if kind == "tuple":
            return tuple(build(*item) for item in items)
        return device if kind == "device" else items[0].numpy() if kind == "array" else items[0]

    return build(*saved["root"])


def call(function: Callable[..., Any], *arguments: Any, **offered: Any) -> Any:
    """Call the function with those of the `offered` keywords that it names."""
    accepted = inspect.signature(function).parameters
    return function(*arguments, **{name: value for name, value in offered.items() if name in accepted})


def is_wrong(what: str, got: Tensor, expected: Any) -> bool:
    """Compare with `expected.value`, and describe any error. Where `expected.bound` is NaN, anything goes."""
    want, bound = expected.value, expected.bound
    if got.shape != want.shape:
        print(f"the {what} has shape {list(got.shape)}, expected {list(want.shape)}")
        return True
    got = got.to(want.device).float()
    error = (got - want).abs().nan_to_num(math.inf, math.inf).masked_fill(got == want, 0)
    share = (error / bound).nan_to_num(0)
    rows = (share > 1).flatten(1).any(1).nonzero().flatten().tolist()
    if rows:
        at = tuple(int(i) for i in torch.unravel_index(share.argmax().cpu(), share.shape))
        print(f"the {what} is wrong in {len(rows)} of {len(got)} rows, from {rows[0]} to {rows[-1]}")
        print(f"worst at {list(at)}: {got[at]:.6g}, expected {want[at]:.6g} within {bound[at]:.2g}")
    return bool(rows)


@torch.no_grad()
def main(data: bytes, make_kernel: Callable[[torch.device], Any]) -> int:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    saved = load(data, device)
    try:
        kernel = make_kernel(device)
    except (ImportError, OSError) as error:
        print(f"cannot load the kernel: {error}", file=sys.stderr)
        return 2
    batch, workspace = saved.batch, torch.zeros(saved.workspace_bytes, dtype=torch.uint8, device=device)
    if hasattr(kernel, "plan"):
        call(kernel.plan, batch, workspace=workspace)
    first = None
    for _ in range(20):  # a race may not show at once
        buffer = torch.full(batch.out_shape, math.nan, device=device).to(batch.out_dtype)
        result = call(getattr(kernel, "run", kernel), batch, out=buffer, workspace=workspace)
        out, lse = result if isinstance(result, tuple | list) else (result, None)
        rows = len(saved.out.value)  # any further rows belong to q's padding
        out, lse = (buffer if out is None else out)[:rows], None if lse is None else lse[:rows]
        if is_wrong("output", out, saved.out) or (lse is not None and is_wrong("LSE", lse, saved.lse)):
            return 1
        out = out.float().nan_to_num()
        first = out if first is None else first
        if saved.same_bits and not torch.equal(out, first):
            print("a second run gives other bits")
            return 1
    print("the result is right")
    return 0


if __name__ == "__main__":
    from pathlib import Path

    data = Path(__file__).with_suffix(".pt.xz").read_bytes()
    sys.exit(main(data, lambda device: call(UnifiedCall, device=device, split=False)))
