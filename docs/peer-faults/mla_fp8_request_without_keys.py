#!/usr/bin/env python3
# Written by checksame. Exits with status 1 if the result differs from float64 attention beyond rounding.
# The inputs, the expected values and their bounds are in the .pt.xz file of the same name.
#
# flashmla-fp8 (vllm 0.35.0): MLA, non-causal, 104 requests of 1 queries and 0-17 keys, 8 heads, page 64, bf16, fp8_cache, splits 2, page_order shuffled, page_gap 1, layers 2, layer 1, unused nan, values tally, focus 0, fp8_query, q_scale 0.7
# the output is wrong in row 0 of request 27; row 0 of request 63 (heads 4-5 of 8): 128 of 425984 elements
# worst at request 27, row 0, head 4, channel 320: 3.38953e+38, expected 0 within 1.2e-38, 2.88e+76 times the bound

from __future__ import annotations

from importlib import import_module

import torch
from torch import Tensor

MODULE = "vllm._flashmla_extension_C"  # only vllm's fork has this kernel


class DenseFp8Call:
    def __init__(self) -> None:
        import_module(MODULE)
        self.ops = torch.ops._flashmla_extension_C

    def plan(self, batch: Batch) -> None:
        rows = batch.max_qo_len * batch.q_heads
        self.schedule = self.ops.get_mla_decoding_metadata_dense_fp8(batch.kv_lens, rows, 1)

    def run(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the output, and the LSE in base e."""
        scales = (batch.q_scale, batch.k_scale)
        out, lse = self.ops.fwd_kvcache_mla_fp8(
            batch.q.unflatten(0, (-1, batch.max_qo_len)),  # [requests, queries, heads, dim]
            *(batch.k_cache, batch.v_dim, batch.kv_lens, batch.block_table, batch.sm_scale, batch.causal),
            *self.schedule,
            *(torch.full((1,), scale, dtype=torch.float32, device=batch.device) for scale in scales),
        )
        return out.reshape(batch.out_shape), lse.transpose(1, 2).flatten(0, 1)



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
    sys.exit(main(data, lambda device: call(DenseFp8Call, device=device, )))
