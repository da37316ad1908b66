"""Runs a real model through two backends, records both runs and diffs them. It needs no GPU.

    python examples/real_model.py OUT [--a torch] [--b checksame] [--fault scale --layer 23]

Needs transformers, and downloads the model (270 MB) at first use.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import checksame

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "A paged cache keeps the keys and values of each request on pages of sixteen tokens. The pages may lie "
    "anywhere in the pool, and a table says which page comes next in line."
)
DECODE_STEPS = 2


def attend(batch: checksame.Batch, k: torch.Tensor, v: torch.Tensor, scale: float, keys: int) -> torch.Tensor:
    """Causal attention of one request, over its first `keys` keys."""
    q = batch.q.float().transpose(0, 1)
    k, v = (x.float().repeat_interleave(batch.q_heads // batch.kv_heads, 1).transpose(0, 1) for x in (k, v))
    visible = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(k.shape[1] - q.shape[1])
    visible[:, keys:] = False
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, visible, scale=scale)
    return out.transpose(0, 1).to(batch.dtype)


def dropped_key(batch: checksame.Batch) -> torch.Tensor:
    return attend(batch, *batch.unpaged(), batch.sm_scale, batch.max_kv_len - 1)


def wrong_scale(batch: checksame.Batch) -> torch.Tensor:
    return attend(batch, *batch.unpaged(), 1.1 * batch.sm_scale, batch.max_kv_len)


def swapped_page(batch: checksame.Batch) -> torch.Tensor:
    """The table's last two entries change places."""
    pages = batch.kv_indices.long()
    pages[-2:] = pages[-2:].flip(0)
    k, v = (cache[pages].flatten(0, 1)[: batch.max_kv_len] for cache in (batch.k_cache, batch.v_cache))
    return attend(batch, k, v, batch.sm_scale, batch.max_kv_len)


FAULTS = {"dropped-key": dropped_key, "scale": wrong_scale, "swapped-page": swapped_page}


def load() -> tuple[Any, torch.Tensor]:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    return model, AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids


def run(model: Any, ids: torch.Tensor, folder: Path, backend: Any, layers: dict | None = None) -> None:
    """A prefill, then decode steps. Every run is fed the same tokens, so that all its steps compare."""
    model.set_attn_implementation(checksame.register_attention(backend, layers=layers))
    with checksame.record(folder, model, overwrite=True):
        model.generate(
            ids[:, : -DECODE_STEPS - 1],
            max_new_tokens=DECODE_STEPS + 1,
            prefix_allowed_tokens_fn=lambda _, so_far: [int(ids[0, len(so_far)])],
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path, help="the dumps go to OUT/a and OUT/b")
    parser.add_argument("--a", default="torch", help="a backend")
    parser.add_argument("--b", default="checksame", help="another")
    parser.add_argument("--fault", choices=FAULTS, help="to plant in one layer of B")
    parser.add_argument("--layer", type=int, default=23, choices=range(30), metavar="N")
    args = parser.parse_args()
    model, ids = load()
    run(model, ids, args.out / "a", args.a)
    run(model, ids, args.out / "b", args.b, {args.layer: FAULTS[args.fault]} if args.fault else None)
    report = checksame.diff(args.out / "a", args.out / "b")
    print(report)
    return 0 if report.ok else 1


if __name__ == "__main__":
    sys.exit(main())
