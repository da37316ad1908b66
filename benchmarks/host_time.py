"""Times what each eager call costs the host, beside flashinfer's: python benchmarks/host_time.py

`checksame bench` gives this figure for `run` and `plan`. Here are the small calls, on 8 tokens, and a `plan`
on pages of 1 for which flashinfer too gets its page list on the host.
"""

import math
from collections.abc import Callable
from functools import partial
from statistics import median

import flashinfer
import torch

import checksame_kernels as ck
from checksame.bench.stopwatch import Stopwatch

TOKENS, Q_HEADS, KV_HEADS, DIM, PAGE_SIZE = 8, 32, 8, 128, 16
ROUNDS = 15  # the two sides take turns, so that both meet the same state of the host
Pair = tuple[Callable[[], object], Callable[[], object]]  # ours, flashinfer's


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def pairs() -> dict[str, Pair]:
    q, k, v = (normal(TOKENS, heads, DIM) for heads in (Q_HEADS, KV_HEADS, KV_HEADS))
    pool = normal(TOKENS, 2, PAGE_SIZE, KV_HEADS, DIM)
    latent = (normal(TOKENS, 512), normal(TOKENS, 64))
    latent_pools = (normal(TOKENS, PAGE_SIZE, 512), normal(TOKENS, PAGE_SIZE, 64))
    outs, lses = normal(2, TOKENS, Q_HEADS, DIM), normal(2, TOKENS, Q_HEADS).float()
    by_token = [each.transpose(0, 1).contiguous() for each in (outs, lses / math.log(2))]

    # Request i holds one token, on page i.
    indptr = torch.arange(TOKENS + 1, device="cuda", dtype=torch.int32)
    requests, positions = indptr[:-1], torch.zeros_like(indptr[:-1])
    slots, table = requests.long() * PAGE_SIZE, (requests, indptr, positions + 1)
    return {
        "RoPE": (
            partial(ck.apply_rope, q, k, positions),
            partial(flashinfer.rope.apply_rope_pos_ids_inplace, q, k, positions),
        ),
        "append": (
            partial(ck.append_kv_slots, k, v, slots, pool),
            partial(flashinfer.append_paged_kv_cache, k, v, requests, positions, pool, *table),
        ),
        "append for MLA": (
            partial(ck.append_mla_slots, *latent, slots, *latent_pools),
            partial(
                flashinfer.append_paged_mla_kv_cache, *latent, requests, positions, *latent_pools, *table
            ),
        ),
        "merge": (partial(ck.merge, outs, lses), partial(flashinfer.merge_states, *by_token)),
    }


def plans(requests: int = 32, keys: int = 2048) -> Pair:
    qo_indptr, indices = torch.arange(requests + 1).int(), torch.randperm(requests * keys).int()
    pages = (qo_indptr * keys, indices, torch.ones(requests).int())
    ours, table = ck.PagedAttention("cuda"), ck.PageTable(qo_indptr, *pages, 1)
    workspace = torch.zeros(128 << 20, dtype=torch.uint8, device="cuda")
    theirs = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, use_tensor_cores=True, backend="fa2")
    return (
        partial(ours.plan, table, q_heads=Q_HEADS, kv_heads=KV_HEADS, qk_dim=DIM, dtype=torch.bfloat16),
        partial(theirs.plan, *pages, Q_HEADS, KV_HEADS, DIM, 1, q_data_type=torch.bfloat16),
    )


def main() -> None:
    stopwatch = Stopwatch(torch.device("cuda", 0), repeats=100)
    print(f"{'us':16}{'checksame':>10}{'flashinfer':>12}")
    for name, calls in (pairs() | {"plan": plans()}).items():
        for call in calls:
            call()
        measure = stopwatch.host_time if name == "plan" else stopwatch.launch_time
        rounds = [list(map(measure, calls)) for _ in range(ROUNDS)]
        ours, theirs = map(median, zip(*rounds, strict=True))
        print(f"{name:16}{ours:10.2f}{theirs:12.2f}", flush=True)


if __name__ == "__main__":
    main()
