"""Diffs transformers against an engine, and then again with each module judged alone.

    python examples/against_engine.py OUT [--model NAME] [--fault v-scale|rope-base] [--layer N]

Needs transformers, and no GPU. The default model is a download of 270 MB.
"""

import argparse
from pathlib import Path

import torch
from small_engine import Engine
from transformers import AutoModelForCausalLM, AutoTokenizer

import checksame

PROMPTS = [
    "The tide went out at dawn, and the boats lay on their sides in the",
    "To sort a list in Python, call",
]
NEW_TOKENS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--fault", choices=["v-scale", "rope-base"])
    parser.add_argument("--layer", type=int, default=11)
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)

    engine = Engine(model)
    attention = engine.get_submodule(f"model.layers.{args.layer}.self_attn")
    if args.fault == "v-scale":
        attention.attn.register_forward_pre_hook(lambda _, given: (*given[:2], given[2] * 1.1, given[3]))
    elif args.fault == "rope-base":
        attention.rotary_emb.base *= 10
    with checksame.record(args.out / "engine", engine, overwrite=True):
        engine.generate(tokenizer(PROMPTS).input_ids, NEW_TOKENS)

    def diff_with_reference(name: str, **options: object) -> checksame.dumps.DiffReport:
        batch = tokenizer(PROMPTS, padding=True, return_tensors="pt")
        with checksame.record(args.out / name, model, overwrite=True, **options):
            model.generate(**batch, max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS, do_sample=False)
        return checksame.diff(args.out / name, args.out / "engine", allow_missing=True)

    report = diff_with_reference("reference")
    print(report, "\nWith the reference fed the engine's values:\n", sep="\n")
    print(diff_with_reference("followed", follow=report))


if __name__ == "__main__":
    main()
