"""Tries the default rule of `checksame diff` on real models: eager against SDPA, then against a fault.

    python benchmarks/diff_models.py SCRATCH [--model NAME]... [--tokens N]

Needs transformers. Dumps that already lie under SCRATCH are used again.
"""

import argparse
import inspect
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM, AutoTokenizer

import checksame

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2", "openai-community/gpt2"]
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
DECODE_STEPS = 16
FAULTY_LAYER = 3
PRODUCTS = {torch.nn.functional.linear, torch.matmul, torch.addmm}


class WideProducts(TorchFunctionMode):
    """Multiplies matrices in fp32 and rounds once, as a GPU does; 16-bit products are slow on many CPUs."""

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in PRODUCTS:
            return func(*args, **(kwargs or {}))
        wide = [arg if arg is None else arg.float() for arg in args]
        return func(*wide, **(kwargs or {})).to(args[0].dtype)


def record(model: Any, ids: torch.Tensor, folder: Path, faulty: bool) -> None:
    """One file a step: module path to output, in execution order. Every run is fed the same tokens."""
    tensors: dict[str, torch.Tensor] = {}

    def keep_attention(name: str, args: tuple) -> None:
        heads = args[0].unflatten(-1, (model.config.num_attention_heads, -1))
        if faulty and f".{FAULTY_LAYER}." in name:
            heads[0, -2:, 1] = heads[0, -2:, 2]  # one head of the last two tokens gets its neighbour's result
        tensors[f"{name}.input"] = heads.clone()

    def keep_output(name: str, out: Any) -> None:
        tensors[name] = (out[0] if isinstance(out, tuple) else out).clone()

    hooks = []
    for name, module in model.named_modules():
        if name.endswith(("o_proj", "attn.c_proj")):
            hooks.append(module.register_forward_pre_hook(lambda _, args, n=name: keep_attention(n, args)))
        elif name.endswith(("attn", "mlp", "norm", "ln_1", "ln_2", "ln_f")) or name[-1:].isdigit():
            hooks.append(module.register_forward_hook(lambda _, __, out, n=name: keep_output(n, out)))
    folder.mkdir(parents=True)
    cache = None
    for step, chunk in enumerate([ids[:, :-DECODE_STEPS], *ids[:, -DECODE_STEPS:].split(1, dim=1)]):
        tensors.clear()
        result = model(chunk, past_key_values=cache, use_cache=True, logits_to_keep=1)
        cache = result.past_key_values
        torch.save({**tensors, "logits": result.logits}, folder / f"step_{step}.pt")
    for hook in hooks:
        hook.remove()


def dump_runs(name: str, dtype: torch.dtype, tokens: int, folder: Path) -> None:
    for run in ["eager", "sdpa", "faulty"]:
        if (folder / run).exists():
            continue
        attention = "eager" if run == "eager" else "sdpa"
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, attn_implementation=attention)
        count = min(tokens + DECODE_STEPS, model.config.max_position_embeddings)
        ids = AutoTokenizer.from_pretrained(name)(inspect.getsource(textwrap), return_tensors="pt").input_ids
        with torch.no_grad(), WideProducts():
            record(model, ids[:, :count], folder / run, faulty=run == "faulty")


def summary(folder: Path) -> str:
    clean = checksame.diff(folder / "eager", folder / "sdpa")
    judged = [item for item in clean.comparisons if item.allowance]
    drift = max((item.error for item in judged), default=0)
    share = max((item.error / item.allowance.limit for item in judged), default=0)
    first = checksame.diff(folder / "eager", folder / "faulty").first_divergence
    return (
        f"{folder.name}: {clean.verdict} on {len(clean.comparisons)} pairs, worst row {drift:.1%}, "
        f"at most {share:.2f} of the limit; fault found at {first.comparison.key if first else None}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--model", action="append")
    parser.add_argument("--tokens", type=int, default=1024)
    args = parser.parse_args()
    for name in args.model or MODELS:
        for label, dtype in DTYPES.items():
            folder = args.scratch / f"{name.split('/')[-1]}-{label}-{args.tokens}"
            dump_runs(name, dtype, args.tokens, folder)
            print(summary(folder), flush=True)


if __name__ == "__main__":
    main()
