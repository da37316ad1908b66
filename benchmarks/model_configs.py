"""Compares `--model` with what the models of the installed transformers pass to their attention function.

    python benchmarks/model_configs.py [MODEL_TYPE ...]   # by default every causal and image-text model
    python benchmarks/model_configs.py --write            # also rewrites the reader's defaults.json

Each default config is read from its JSON, and its text model is run on the meta device. `--write` lists a
model type only if the two agree, or if it cannot be run and is among those whose source was read.
"""

import dataclasses
import json
import math
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

from checksame.errors import ChecksameError
from checksame.models import config as reader
from checksame.models.families import REFUSED
from checksame.models.reading import FEATURE_KEYS, layers_in

# These call no attention function, or do not run on the meta device.
READ_NOT_RUN = """bloom chameleon cohere_compass_text dbrx glm4v_moe_text glm4v_text gpt_neo gpt_neox_japanese
    hunyuan_vl_text jetmoe megatron-bert mpt mvp openai-gpt qwen4_exp_text rembert roformer trocr xglm xmod"""
# What a default config lacks to run, or to have attention at all.
COMPLETIONS: dict[str, dict[str, Any]] = {
    **{name: {"head_dim": 128} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    "bamba": {"attn_layer_indices": [1]},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "granitemoehybrid": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    "lfm2_moe": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
    "nemotron": {"num_key_value_heads": 8},
}
SCALE_IN_QUERY = ("opt", "whisper")  # they multiply q by the usual scale, and pass 1
KEYS = (
    *FEATURE_KEYS,
    *(
        "hidden_size",
        "num_hidden_layers",
        "num_attention_heads",
        "num_key_value_heads",
        "head_dim",
        "v_head_dim",
    ),
    *(
        "use_sliding_window",
        "max_window_layers",
        "attention_chunk_size",
        "local_attention",
        "attention_k_eq_v",
    ),
    *("qk_nope_head_dim", "qk_rope_head_dim", "indexer_budget", "indexer_compress_ratio", "multi_query"),
    *("use_bidirectional_attention", "prefix_lm", "cross_attention_layers"),
)
Call = dict[str, Any]


def record(module: Any, q: Any, k: Any, v: Any, attention_mask: Any = None, **more: Any) -> tuple[Any, None]:
    """Stands in for an attention kernel, and notes what it is asked for."""
    mask = getattr(attention_mask, "meaning", {})
    sinks = any(more.get(name) is not None for name in ("s_aux", "sinks"))
    call = {
        "q_heads": q.shape[1],
        "kv_heads": k.shape[1],
        "dims": (q.shape[3], v.shape[3]),
        "scale": more.get("scaling") or q.shape[3] ** -0.5,
        "window": mask.get("sliding_window", more.get("sliding_window")) or 0,
        "chunk": mask.get("chunked", 0),
        "cap": more.get("softcap") or 0,
        "sinks": sinks,
        "sparse": more.get("indices") is not None or k.shape[2] != q.shape[2],
        "causal": more.get("is_causal", getattr(module, "is_causal", True)),
        "other": more.get("position_bias") is not None,
    }
    CALLS.append(call)
    return q.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3]), None


def describe_mask(batch_size: int, q_length: int, kv_length: int, mask_function: Any, **more: Any) -> Any:
    def names(function: Any) -> Iterator[str]:
        yield function.__qualname__
        for cell in function.__closure__ or ():
            for inner in cell.cell_contents if isinstance(cell.cell_contents, tuple) else ():
                yield from names(inner)

    mask: Any = torch.zeros(batch_size, 1, q_length, kv_length, device="meta")
    kinds = (kind for kind in ("sliding_window", "chunked") if kind in " ".join(names(mask_function)))
    mask.meaning = dict.fromkeys(kinds, more.get("local_size"))
    return mask


CALLS: list[Call] = []
transformers.AttentionInterface.register("record", record)
transformers.AttentionMaskInterface.register("record", describe_mask)


def text_of(config: Any) -> Any:
    return getattr(config, "text_config", None) or config


def observed(config: Any) -> list[Call]:
    """Run the text model on 8 tokens. Experts and recurrent layers need values, so they are skipped."""
    if config.model_type == "paligemma":  # this flag lets the outer model pass in its mask of a prefix
        config.text_config.use_bidirectional_attention = False
    config = text_of(config)
    config._attn_implementation = "record"
    CALLS.clear()
    with torch.device("meta"), torch.no_grad():
        model = _model_class(config)(config).eval()
        for module in model.modules():
            if type(module).__name__.endswith(("Experts", "DeltaNet", "Mixer", "DeltaAttention")):
                module.forward = lambda hidden_states, *_, **__: hidden_states
        tokens = torch.zeros(1, 8, dtype=torch.long)
        model(input_ids=tokens, **({"decoder_input_ids": tokens} if config.is_encoder_decoder else {}))
    return [call for i, call in enumerate(CALLS) if call not in CALLS[:i]]


def _model_class(config: Any) -> Any:
    if type(config) in transformers.MODEL_MAPPING and config.model_type != "whisper":
        return transformers.MODEL_MAPPING[type(config)]
    if config.model_type == "whisper":
        return transformers.WhisperForCausalLM
    module = import_module(type(config).__module__.replace(".configuration_", ".modeling_"))
    return getattr(module, type(config).__name__.replace("Config", "Model"))


def agrees(layer: Any, call: Call, model_type: str) -> bool:
    get = layer.settings.get
    scale = get("sm_scale", get("head_dim") ** -0.5)
    # transformers runs MLA expanded, so the latent form shares only the heads and the options with it.
    shape = layer.is_mla or (get("kv_heads"), (get("head_dim"), get("v_head_dim"))) == (
        call["kv_heads"],
        call["dims"],
    )
    return (
        shape
        and (model_type in SCALE_IN_QUERY or math.isclose(scale, call["scale"], rel_tol=1e-6))
        and (get("q_heads"), get("chunk_size", 0)) == (call["q_heads"], call["chunk"])
        and (get("logits_soft_cap", 0), get("sinks", False)) == (call["cap"], call["sinks"])
        and (("top_k" in layer.settings), get("causal", True)) == (call["sparse"], call["causal"])
        and (call["sparse"] or get("window_left", -1) + 1 == call["window"])
        and not call["other"]
    )


def compare(config: Any) -> tuple[str, str]:
    """Return "agrees", "DIFFERS", "refused" or "not run", and any detail."""
    try:
        layers = layers_in(json.loads(config.to_json_string()))
    except ChecksameError as error:
        return "refused", str(error)
    try:
        calls = observed(config)
    except Exception as error:
        return "not run", f"{type(error).__name__}: {str(error)[:80]!r}"
    if not calls:
        return "not run", "it calls no attention function"
    layers = [layer for layer in layers if "spans" not in layer.settings]  # text alone shows no spans
    table = [[agrees(layer, call, text_of(config).model_type) for call in calls] for layer in layers]
    unseen = [layer.name for layer, row in zip(layers, table, strict=True) if not any(row)]
    if set(unseen) <= {"cross"} and all(map(any, zip(*table, strict=True))):  # nor images to attend to
        return "agrees", ", ".join(layer.name for layer in layers)
    return "DIFFERS", f"read {[dict(layer.settings) for layer in layers]}, ran {calls}"


def defaults_of(config: Any) -> dict[str, Any]:
    """Return the defaults of the keys that are read. A key that is derived from others has None."""
    declared = {field.name: field.default for field in dataclasses.fields(config)}
    declared = {key: value for key, value in declared.items() if value is not dataclasses.MISSING}
    saved = reader.respelled(json.loads(config.to_json_string()))
    nested = reader.respelled({"attn_config": saved.get("attn_config")})
    keys = {
        **{key: saved[key] for key in FEATURE_KEYS if key in saved},
        **nested,
        **reader.respelled(declared),
    }
    found = {key: keys[key] for key in KEYS if key in keys and (keys[key] is not None or key in FEATURE_KEYS)}
    found |= {key: saved[key] for key in ("is_encoder_decoder", "cross_attention_layers") if saved.get(key)}
    if saved.get("layer_types"):
        found["layer_types"] = list(dict.fromkeys(saved["layer_types"]))
    if "compressed_sparse_attention" in found.get("layer_types", ()):
        found["max_position_embeddings"] = saved["max_position_embeddings"]
    if (saved.get("rope_parameters") or {}).get("mscale_all_dim") and found.get("kv_lora_rank"):
        found["rope_parameters"] = saved["rope_parameters"]
    return found


def main(words: list[str]) -> int:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    every = {**causal, **modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}
    write, table, counts = words == ["--write"], reader.defaults(), Counter[tuple[str, bool]]()
    if write:
        table.clear()
    for name in every if write or not words else words:
        try:
            config = transformers.AutoConfig.for_model(name)
        except Exception:
            print(f"{name}: has no default config")
            continue
        text_type, before = text_of(config).model_type, dict(table)
        if write and text_type not in REFUSED:
            table.setdefault(text_type, defaults_of(text_of(config)))
            table.setdefault(name, text_type)
        if name in COMPLETIONS:
            config = transformers.AutoConfig.for_model(name, **COMPLETIONS[name])
        outcome, detail = compare(config)
        read = text_type in READ_NOT_RUN.split() and outcome != "DIFFERS"
        if write and not (outcome == "agrees" or read):
            table.clear()
            table.update(before)
        counts[outcome, name in causal] += 1
        print(f"{name}: {outcome}: {detail}", flush=True)
    for (outcome, is_causal), count in sorted(counts.items()):
        print(f"{count} {'causal' if is_causal else 'other'} models: {outcome}")
    if write:
        lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(table[name])}" for name in sorted(table))
        Path(reader.__file__).with_name("defaults.json").write_text(f"{{\n{lines}\n}}\n")
    return any(outcome == "DIFFERS" for outcome, _ in counts)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
