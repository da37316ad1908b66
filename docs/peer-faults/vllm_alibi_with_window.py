#!/usr/bin/env python3
# Written by checksame. Exits with status 1 if the result differs from float64 attention beyond rounding.
# The inputs, the expected values and their bounds are in the .pt.xz file of the same name.
#
# vllm-chunked (vllm 0.35.0): causal, 2 queries, 32 keys, 8/2 heads, dim 224, page 256, fp16, window_left 30, splits 7, layout HND, unused zeros, alibi
# the output is wrong in row 1 of request 0 (heads 1-7 of 8): 1182 of 3584 elements
# worst at request 0, row 1, head 7, channel 121: 0.161377, expected 0.0802474 within 0.0007, 115 times the bound
# unexplained: no hypothesis reproduces row 1 of request 0 (heads 1-7)
# in a key census, with q = 0, every row saw the right keys
# the time for shrinking ran out, so the fault may not need all of this case

from __future__ import annotations

from functools import cache
from importlib import import_module

import torch
from torch import Tensor


@cache
def scalar(value: float, device: torch.device) -> Tensor:
    return torch.tensor(value, dtype=torch.float32, device=device)


class ChunkedCall:
    MODULE = "vllm.v1.attention.ops.chunked_prefill_paged_decode"

    def __init__(self) -> None:
        self.function = import_module(self.MODULE).chunked_prefill_paged_decode

    def run(self, batch: Batch, out: Tensor) -> tuple[Tensor, None]:
        """Return the output. It gives no LSE."""
        k, v = (x.transpose(1, 2) if batch.layout == "HND" else x for x in (batch.k_cache, batch.v_cache))
        # The kernel takes the queries' own K and V apart from the cache, in the dtype of q.
        page = batch.block_table[batch.batch_indices, batch.positions // batch.page_size]
        k_new, v_new = (
            (x.view(torch.uint8)[page, batch.positions % batch.page_size].view(x.dtype).float() * scale)
            for x, scale in ((k, batch.k_scale), (v, batch.v_scale))
        )
        self.function(
            query=batch.q,
            key=k_new.to(batch.dtype),
            value=v_new.to(batch.dtype),
            output=out,
            kv_cache_dtype="fp8" if batch.case.fp8_cache else "auto",
            # K is [pages, kv_heads, dim / x, page_size, x], and V is [pages, kv_heads, dim, page_size].
            key_cache=k.unflatten(3, (-1, 16 // k.itemsize)).permute(0, 2, 3, 1, 4),
            value_cache=v.permute(0, 2, 3, 1),
            block_table=batch.block_table,
            query_start_loc=batch.qo_indptr,
            seq_lens=batch.kv_lens,
            max_seq_len=batch.max_kv_len,
            max_query_len=batch.max_qo_len,
            k_scale=scalar(batch.k_scale, batch.device),
            v_scale=scalar(batch.v_scale, batch.device),
            alibi_slopes=batch.alibi_slopes,
            sliding_window=batch.window_left + 1,
            sm_scale=batch.sm_scale,
            output_scale=scalar(1 / batch.out_scale, batch.device) if batch.case.fp8_out else None,
            sinks=batch.sinks,
            **({} if batch.causal else {"causal": False}),
        )
        return out, None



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
    sys.exit(main(data, lambda device: call(ChunkedCall, device=device, )))
