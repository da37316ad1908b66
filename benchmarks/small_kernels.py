"""Times RoPE in place and the merge beside flashinfer's, on a GPU: python benchmarks/small_kernels.py"""

import math
from collections.abc import Callable
from functools import partial

import flashinfer
import torch

import checksame_kernels as ck
from checksame.bench.stopwatch import Stopwatch
from checksame.serving import split_qkv

Q_HEADS, KV_HEADS, DIM = 32, 8, 128
Pair = tuple[Callable[[], object], Callable[[], object]]  # ours, flashinfer's


def rope(tokens: int, interleaved: bool = False) -> Pair:
    fused = torch.randn(tokens, (Q_HEADS + 2 * KV_HEADS) * DIM, device="cuda", dtype=torch.bfloat16)
    q, k, _ = split_qkv(fused, Q_HEADS, KV_HEADS, DIM)
    positions = torch.arange(tokens, device="cuda", dtype=torch.int32)
    return (
        partial(ck.apply_rope, q, k, positions, ck.Rope(interleaved=interleaved)),
        partial(flashinfer.rope.apply_rope_pos_ids_inplace, q, k, positions, interleave=interleaved),
    )


def merge(tokens: int, parts: int) -> Pair:
    outs = torch.randn(parts, tokens, Q_HEADS, DIM, device="cuda", dtype=torch.bfloat16)
    lses = torch.randn(parts, tokens, Q_HEADS, device="cuda")
    by_token = (each.transpose(0, 1).contiguous() for each in (outs, lses / math.log(2)))
    return partial(ck.merge, outs, lses), partial(flashinfer.merge_states, *by_token)


def main() -> None:
    stopwatch = Stopwatch(torch.device("cuda", 0), repeats=30)
    jobs = {
        "RoPE, 16 tokens": partial(rope, 16),
        "RoPE, 256 tokens": partial(rope, 256),
        "RoPE, 8192 tokens": partial(rope, 8192),
        "RoPE, 8192 tokens, interleaved": partial(rope, 8192, interleaved=True),
        "merge of 2, 64 tokens": partial(merge, 64, 2),
        "merge of 2, 8192 tokens": partial(merge, 8192, 2),
        "merge of 8, 1024 tokens": partial(merge, 1024, 8),
        "merge of 32, 16 tokens": partial(merge, 16, 32),
        "merge of 32, 256 tokens": partial(merge, 256, 32),
    }
    print(f"{'us':32}{'checksame':>10}{'flashinfer':>12}")
    for name, make in jobs.items():
        times = []
        for call in make():
            call()
            times.append(stopwatch.device_time(stopwatch.captured(call) or call))
        print(f"{name:32}{times[0]:10.1f}{times[1]:12.1f}", flush=True)


if __name__ == "__main__":
    main()
