"""Records one architecture's runs with plain hooks, and lists the pairs with their right answers."""

import json
from pathlib import Path
from typing import Any

import torch
from engine import record_engine
from faults import FAULTS, FUSED, layers_of, planted
from models import Architecture
from torch.overrides import TorchFunctionMode

import checksame

NEW_TOKENS = 4
_CHUNK = 5
_IN_ENGINE = ("v-scale", "zeroed-slot", "norm-epsilon", "lost-shard", "wrong-experts")


class WideProducts(TorchFunctionMode):
    """Multiplies 16-bit matrices in fp32 and rounds once, as torch does, but 5 to 40 times faster on AVX2."""

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name in ("matmul", "addmm", "bmm", "conv1d") or (name == "linear" and args[0][..., 0].numel() > 8):
            wide = (x.float() if isinstance(x, torch.Tensor) else x for x in args)
            return function(*wide, **kwargs or {}).to(args[0].dtype)
        return function(*args, **kwargs or {})


def _inputs(model: Any, prompts: list[list[int]]) -> dict[str, torch.Tensor]:
    """Return a padded batch, or for Whisper the features of noise that lasts as long as each prompt."""
    if model.main_input_name == "input_features":
        features = torch.full((len(prompts), 80, 3000), -0.6)
        for clip, prompt in zip(features, prompts, strict=True):
            frames, generator = 5 * len(prompt), torch.Generator().manual_seed(len(prompt))
            clip[:, :frames] = torch.randn(80, frames, generator=generator) * 0.4
        return {"input_features": features.to(model.dtype)}
    side = "right" if model.config.is_encoder_decoder else "left"
    rows = [torch.tensor(prompt) for prompt in prompts]
    ids, mask = (
        torch.nn.utils.rnn.pad_sequence(x, batch_first=True, padding_side=side)
        for x in (rows, [torch.ones_like(row) for row in rows])
    )
    return {"input_ids": ids, "attention_mask": mask}


def _generate(folder: Path, model: Any, attention: str, prompts: list[list[int]], **options: Any) -> list:
    """Record a greedy run, and return each request's new tokens."""
    for module in model.modules():  # T5's stacks have configs of their own
        if hasattr(module, "set_attn_implementation"):
            module.set_attn_implementation(attention)
    lengths = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS}
    with checksame.record(folder, model):
        ids = model.generate(**_inputs(model, prompts), do_sample=False, pad_token_id=0, **lengths, **options)
    return ids[:, -NEW_TOKENS:].tolist()


@torch.no_grad()
def record_pairs(architecture: Architecture, folder: Path) -> None:
    """Write the dumps, and `pairs.json`: for each pair its runs, and the faulty layer or null."""
    prompts, pairs = architecture.prompts(), {}
    _generate(folder / "fp32", architecture.load(torch.float32), "eager", prompts[:1])
    _generate(folder / "fp16", architecture.load(torch.float16), FUSED, prompts[:1])
    model = architecture.load(torch.bfloat16)
    _generate(folder / "one", model, "eager", prompts[:1])
    new = _generate(folder / "batch", model, "eager", prompts)
    _generate(folder / "batch-fused", model, "sdpa" if model._supports_sdpa else FUSED, prompts)
    _generate(folder / "one-fused", model, FUSED, prompts[:1])
    _generate(folder / "long", model, "eager", [architecture.long_prompt()])
    _generate(folder / "long-fused", model, FUSED, [architecture.long_prompt()])
    right = {
        "long": ("long", "long-fused"),
        "padded": ("batch", "batch-fused"),
        "fused": ("one", "one-fused"),
    }
    right |= {"fp32-bf16": ("fp32", "one"), "fp32-fp16": ("fp32", "fp16")}
    requests = [prompt + tokens[:-1] for prompt, tokens in zip(prompts, new, strict=True)]
    lengths, has_engine = list(map(len, prompts)), not model.config.is_encoder_decoder
    if has_engine:
        _generate(folder / "chunked", model, FUSED, prompts[:1], prefill_chunk_size=_CHUNK)
        record_engine(folder / "engine", model, requests, lengths, renamed=False)
        record_engine(folder / "renamed", model, requests, lengths, renamed=True)
        right |= {"chunked": ("one", "chunked"), "engine": ("batch", "engine")}
        right |= {"renamed": ("batch", "renamed")}
    pairs = {name: [*runs, None] for name, runs in right.items()}
    for at, fault in enumerate(FAULTS):
        layer = 1 + at % min(len(layers_of(model)) - 1, 9)
        with planted(fault, model, layer) as fits:
            if fits:
                _generate(folder / fault, model, FUSED, prompts[:1])
                pairs[fault] = ["one", fault, layer]
        # In layer 0 too, where no sound layer has shown how the tensors correspond.
        layer, name = at // 2 % 3, f"engine-{fault}"
        with planted(fault, model, layer) as fits:
            if fits and has_engine and fault in _IN_ENGINE:
                record_engine(folder / name, model, requests, lengths, renamed=at % 4 > 1)
                pairs[name] = ["batch", name, layer]
    (folder / "pairs.json").write_text(json.dumps(pairs))
