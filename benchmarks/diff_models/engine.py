"""Records a transformers model as an engine would run it, with the tensors that vLLM's models have.

Each request runs alone, in chunks, on its own cache. A step's rows are then joined, and restated: fused
projections, SiluAndMul, layers that return `(hidden, residual)`, and routers that show only their logits.
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from faults import layers_of
from torch import Tensor
from transformers import DynamicCache

import checksame

_BUDGET = 12  # tokens in a step
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
_OTHER_NAMES = {
    r"^\w+\.(layers|h)\.": "blocks.",
    "self_attn|attention(?![_a-z])": "attn",
    "qkv_proj|query_key_value": "wqkv",
    r"o_proj|dense$": "wo",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp|block_sparse_moe": "ffn",
    "gate_up_proj": "w13",
    "down_proj": "w2",
    "lm_head|embed_out": "head",
}


def _schedule(requests: list[list[int]], prompts: list[int]) -> Iterator[list[tuple[int, range]]]:
    """Yield each step's requests and positions: decodes first, then chunks of prompts, last request first."""
    done = [0] * len(requests)
    while waiting := [r for r in reversed(range(len(requests))) if done[r] < len(requests[r])]:
        step, room = [], _BUDGET
        for r in sorted(waiting, key=lambda r: done[r] < prompts[r]):
            if count := min(max(prompts[r] - done[r], 1), room):
                step.append((r, range(done[r], done[r] + count)))
                done[r], room = done[r] + count, room - count
        yield step


def _restated(found: dict[str, Tensor], blocks: list[str]) -> Iterator[tuple[str, Tensor]]:
    before = None
    for name, value in found.items():
        parent, _, word = name.rpartition(".")
        fused = next((own for own, parts in _FUSED.items() if word in parts), "")
        parts = [found.get(f"{parent}.{part}") for part in _FUSED.get(fused, ())]
        if name in blocks:
            yield from ((name, before), (f"{name}.1", value - before))
        elif word == "act_fn" and f"{parent}.up_proj" in found:
            continue
        elif parts and all(part is not None for part in parts):
            if word == _FUSED[fused][-1]:
                yield f"{parent}.{fused}", torch.cat(parts, -1)
            if word == "up_proj" and f"{parent}.act_fn" in found:
                yield f"{parent}.act_fn", found[f"{parent}.act_fn"] * value
        else:
            yield name, value
        before = value


def record_engine(
    folder: Path, model: Any, requests: list[list[int]], prompts: list[int], renamed: bool, **filters: Any
) -> None:
    """`requests` holds all tokens to feed, and `prompts` how many of each are its prompt."""
    blocks = [name for name, module in model.named_modules() if module in set(layers_of(model))]
    caches = [DynamicCache(config=model.config) for _ in requests]
    outputs: dict[str, Tensor] = {}

    def keep(name: str, _module: Any, _args: Any, output: Any) -> None:
        if isinstance(first := output[0] if isinstance(output, tuple) else output, Tensor):
            outputs[name] = first

    def run(request: int, span: range) -> dict[str, Tensor]:
        ids = torch.tensor([requests[request][span.start : span.stop]])
        model(ids, cache=caches[request], logits_to_keep=1)
        rows = {name: x.flatten(0, -2) for name, x in outputs.items()}
        return {"input_ids": ids[0], "positions": torch.tensor(span), **dict(_restated(rows, blocks))}

    with ExitStack() as stack, checksame.record(folder, **filters) as recorder:
        for name, module in model.named_modules():
            if name and not re.search(
                r"rotary|experts\.act|[qk]_norm|kv_[ab]_(layernorm|proj$)|drop|wpe", name
            ):
                stack.enter_context(module.register_forward_hook(partial(keep, name)))
        for step in _schedule(requests, prompts):
            parts = [run(*chunk) for chunk in step]
            for name in parts[0]:
                layer, shown = re.search(r"\.(\d+)", name), name
                for old, new in _OTHER_NAMES.items() if renamed else ():
                    shown = re.sub(old, new, shown)
                recorder.tensor(shown, torch.cat([part[name] for part in parts]), layer and int(layer[1]))
            recorder.next_step()
