"""Which kind of attention each layer of a config has."""

import re
from collections.abc import Iterator
from typing import Any

from checksame.errors import ChecksameError
from checksame.models.config import Config, defaults
from checksame.models.families import GEMMA_4, SINKS_IN_WINDOWS

GLOBAL, WINDOW, CHUNKED, TOP_K = "global", "window", "chunked", "top-k"
COMPRESSED, COMPRESSED_TOP_K = "compressed", "compressed-top-k"  # DeepSeek V4
_KINDS = {
    **dict.fromkeys(("full_attention", "attention", "global", "hybrid"), GLOBAL),
    **dict.fromkeys(("sliding_attention", "local", "hybrid_sliding"), WINDOW),
    **dict.fromkeys(("indexed_attention", "deepseek_sparse_attention"), TOP_K),
    "chunked_attention": CHUNKED,
    "heavily_compressed_attention": COMPRESSED,
    "compressed_sparse_attention": COMPRESSED_TOP_K,
    **dict.fromkeys(("linear_attention", "mamba", "recurrent", "conv", "mlp", "moe"), ""),  # no softmax
}
_BY_COMPRESS_RATIO = {
    0: "sliding_attention",
    4: "compressed_sparse_attention",
    128: "heavily_compressed_attention",
}
_MOST_LAYERS = 4096


def attention_layers(config: Config) -> Iterator[tuple[str, Config]]:
    """Yield the kind of each attention layer, and the config with that layer's own keys."""
    per_layer = {}
    for index, keys in config.get("per_layer_config", dict, {}).items():
        if not (index.isdecimal() and isinstance(keys, dict)):
            raise ChecksameError(f"per_layer_config must map layer numbers to keys, and has {index!r}")
        per_layer[int(index)] = keys
    heads = config.get("num_attention_heads_per_layer", tuple[int, ...], ())
    if (per_layer or len(set(heads)) > 1) and not config.given.get("layer_types"):
        raise ChecksameError("it gives keys for single layers, but no layer_types")
    for index, name in enumerate(_layer_types(config)):
        if name not in _KINDS:
            raise ChecksameError(f"layer {index} has the unknown type {name!r}")
        if kind := _KINDS[name]:
            if config.family == "recurrent_gemma":
                kind = WINDOW
            elif kind == GLOBAL and config.keys.get("indexer_budget"):  # Qwen4's older name for them
                kind = TOP_K
            own = {"layer_index": index, **_keys_of_kind(config, kind), **per_layer.get(index, {})}
            if index < len(heads):
                own["num_attention_heads"] = heads[index]
            yield kind, config.overridden(own)


def _layer_types(config: Config) -> tuple[str, ...]:
    """Return each layer's kind of attention, from the config's `layer_types` if it has that list.

    Otherwise other keys or the model type give the kinds, though not always in the layers' order.
    """
    if config.given.get("layer_types") is not None:
        return config.get("layer_types", tuple[str, ...])
    if ratios := config.get("compress_ratios", tuple[int, ...]):
        return tuple(_BY_COMPRESS_RATIO.get(ratio, f"compress ratio {ratio}") for ratio in ratios)
    if config.family == "bamba" and not config.keys.get("attn_layer_indices"):
        return ()
    if config.family == "dots3_note_text":
        raise ChecksameError("it has no layer_types; save it again with transformers")
    layers = range(min(config.count("num_hidden_layers", 1), _MOST_LAYERS))
    usual = tuple(defaults().get(config.family, {}).get("layer_types") or ())
    if not config.keys.get("sliding_window") or not config.flag("use_sliding_window", True):
        absent = {"sliding_attention"}
        if not config.keys.get("attention_chunk_size"):
            absent.add("chunked_attention")
        return tuple("full_attention" if name in absent else name for name in usual) or (
            "indexed_attention" if config.keys.get("index_topk") else "full_attention",
        ) * len(layers)
    if config.family == "smollm3":
        slides = [not rotates for rotates in config.get("no_rope_layers", tuple[int, ...], (1, 0))]
    elif config.family == "qwen2_moe":
        slides = [i % 2 == 0 and i < config.get("max_window_layers", int, 0) for i in layers]
    elif "max_window_layers" in config.keys and config.family != "qwen3_moe":
        slides = [i >= config.get("max_window_layers", int, 0) for i in layers]
    elif pattern := config.get("sliding_window_pattern", int | str):  # every nth layer is global, or "LLLG"
        slides = (
            [(i + 1) % pattern > 0 for i in layers]
            if isinstance(pattern, int)
            else [c == "L" for c in pattern]
        )
    else:
        return usual or ("sliding_attention",)
    return tuple("sliding_attention" if slide else "full_attention" for slide in slides)


def _keys_of_kind(config: Config, kind: str) -> dict[str, Any]:
    """Return the keys in which layers of this kind differ, in configs that have no `per_layer_config`."""
    keys: dict[str, Any] = {}
    if config.family in GEMMA_4 and kind == GLOBAL and "per_layer_config" not in config.given:
        keys["head_dim"] = config.count("global_head_dim", 512)
        if config.flag("attention_k_eq_v") and config.keys.get("num_global_key_value_heads"):
            keys["num_key_value_heads"] = config.count("num_global_key_value_heads")
    if kind == WINDOW:
        if config.family in SINKS_IN_WINDOWS:
            keys["num_key_value_heads"] = 2 * config.count("num_key_value_heads")
            if config.keys.get("sliding_window_size"):  # this leaves the query's own key out
                keys["sliding_window"] = config.count("sliding_window_size") + 1
        if config.keys.get("local_attention"):  # ModernBERT counts both sides
            keys["sliding_window"] = config.count("local_attention") // 2
        keys |= {key[4:]: value for key, value in config.keys.items() if re.match("swa_", key) and value}
    return keys
