"""Reads the kinds of attention layer from a Hugging Face config. What it does not understand, it refuses."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from checksame.attention.scores.alibi import standard_slopes
from checksame.errors import ChecksameError
from checksame.models import families
from checksame.models.config import Config, defaults, locate, read_json, text_config
from checksame.models.layer import Layer
from checksame.models.layer_types import (
    CHUNKED,
    COMPRESSED,
    COMPRESSED_TOP_K,
    GLOBAL,
    TOP_K,
    WINDOW,
    attention_layers,
)
from checksame.problem import Request

# Engines and transformers disagree on these where the model type does not have them.
FEATURE_KEYS = (
    *("sliding_window", "attn_logit_softcapping", "query_pre_attn_scalar", "attention_multiplier"),
    *("kv_lora_rank", "index_topk", "alibi"),
)
# A key that matches the first pattern may change attention. It must be off, or match the second.
_TELLING = re.compile(
    r"sink(?!horn)|alibi|soft_?cap|window|sliding|(sparse|chunk|local)_att|(attn|attention)_(type|scale|mult)"
    r"|relative_|position_bias|index_kpool"
)
_UNDERSTOOD = re.compile(
    r"(\w*_)?sliding_window(_pattern|_size)?|max_window_layers|local_attention|attention_types|attn_type(_list)?"
    r"|add_(swa|full)_attention_sink_bias|learnable_sink\w*|(offset_)?alibi(_bias_max)?|attention_multiplier"
    r"|(attn|final|router)_logit_softcapping|logits_soft_cap"
    r"|attn_scale|global_attention_scale"  # Llama 4 and Ergo multiply q and K before the kernel
)
_MOST_HEADS = 4096


def read_model(model: str, tp: int = 1) -> tuple[Layer, ...]:
    """Return each kind of attention layer of a model, as the first of `tp` tensor-parallel ranks runs it.

    `model` is a config.json, its folder, or a name on the Hugging Face Hub.
    """
    document = read_json(locate(model))
    try:
        for layer in (layers := layers_in(document)):
            layer.case([Request(1, 1)])  # raises if no case can have these settings
    except ChecksameError as error:
        raise ChecksameError(f"cannot tell the attention of {model}: {error}") from None
    return tuple(layer.sharded(tp) for layer in layers)


def layers_in(document: Mapping[str, Any]) -> list[Layer]:
    config = text_config(document)
    _refuse_unknown_keys(config)
    layers: list[Layer] = []
    for kind, own in attention_layers(config):
        for layer in _calls(kind, own):
            if all(layer.settings != earlier.settings for earlier in layers):
                if any(layer.name == earlier.name for earlier in layers):
                    layer = replace(layer, name=f"{layer.name}-layer-{own.keys['layer_index']}")
                layers.append(layer)
    if not layers:
        raise ChecksameError("it has no attention layers")
    return layers


def _refuse_unknown_keys(config: Config) -> None:
    for key, value in config.given.items():
        unknown = value and _TELLING.search(key) and not _UNDERSTOOD.fullmatch(key)
        if unknown or (key == "position_embedding_type" and re.match("relative|alibi", str(value))):
            raise ChecksameError(
                f"it sets {key} to {value!r:.80}, and checksame does not know what that does"
            )
    if config.get("attn_type", str) not in (None, "multihead_attention"):
        raise ChecksameError(f"it has the unknown attn_type {config.keys['attn_type']!r}")
    for key in FEATURE_KEYS if config.family else ():
        off = key == "sliding_window" and not config.flag("use_sliding_window", True)
        if config.given.get(key) and key not in defaults()[config.family] and not off:
            raise ChecksameError(
                f"it sets {key}, which {config.family} does not have. To apply it, delete model_type and "
                f"architectures from a copy; otherwise delete {key}"
            )


def _calls(kind: str, config: Config) -> Iterator[Layer]:
    """Yield the forms in which an engine calls a kernel for one layer."""
    heads = config.count("num_attention_heads")
    if heads > _MOST_HEADS:
        raise ChecksameError(f"num_attention_heads must be at most {_MOST_HEADS}, not {heads}")
    mask = _mask(kind, config)
    if config.family == "deepseek_v4":  # one head of 512 is both K and V
        dim = config.count("head_dim")
        yield Layer.mla(kind, heads, dim, 0, **mask, **_scores(kind, config, dim, always_scale=True))
    elif config.keys.get("kv_lora_rank"):
        rope = config.get("qk_rope_head_dim", int, 0)
        dim = config.count("qk_nope_head_dim") + rope
        more = {**mask, **_scores(kind, config, dim, always_scale=True)}
        yield Layer.mla(f"{kind}-mla", heads, config.count("kv_lora_rank"), rope, **more)
        if kind != TOP_K:  # for prefill, engines expand the latent into a K and V for each head
            v_dim = config.count("v_head_dim", None if config.family != "minicpm3" else _split_width(config))
            yield replace(
                Layer.paged(f"{kind}-expanded", heads, heads, dim, v_dim, **more), prefill_only=True
            )
    else:
        dim = config.count("head_dim") if config.keys.get("head_dim") else _split_width(config)
        shape = heads, _kv_heads(config, heads), dim, config.count("v_head_dim", dim)
        scores = _scores(kind, config, dim)
        yield Layer.paged(kind, *shape, **mask, **scores)
        if _has_spans(kind, config):
            clamp: dict[str, Any] = {"clamp_spans": True} if kind == WINDOW else {}
            yield Layer.paged(f"{kind}-spans", *shape, **mask, **scores, spans=True, **clamp)
        crossing = ("is_encoder_decoder", "add_cross_attention", "cross_attention_layers")
        if any(map(config.keys.get, crossing)):
            yield Layer.paged("cross", *shape, causal=False, **scores)


def _split_width(config: Config) -> int:
    width = config.count("hidden_size") * (2 if config.family in families.ZAMBA else 1)
    if width < (heads := config.count("num_attention_heads")):
        raise ChecksameError(f"a hidden_size of {width} is too small for {heads} heads")
    return width // heads


def _kv_heads(config: Config, heads: int) -> int:
    if "multi_query" in config.keys and not config.flag("new_decoder_architecture"):  # Falcon, StarCoder
        return 1 if config.flag("multi_query") else heads
    return config.count("num_key_value_heads", heads)


def _mask(kind: str, config: Config) -> dict[str, Any]:
    both_ways = config.keys.get("use_bidirectional_attention") in (True, "all") and not _is_prefix_lm(config)
    encoder = config.family in families.ENCODERS and not config.flag("is_decoder")
    causal = config.flag("is_causal", True) and not (both_ways or encoder)
    if not causal and kind != GLOBAL and not (kind == WINDOW and both_ways and config.family != "gemma2"):
        raise ChecksameError(f"checksame does not know how far its non-causal {kind} layers see")
    if kind == GLOBAL:
        return {} if causal else {"causal": False}
    if kind == CHUNKED:
        return {"chunk_size": config.count("attention_chunk_size")}
    if kind == TOP_K:
        if config.keys.get("indexer_budget"):  # whole groups of keys, and then the unfinished one
            return {"top_k": config.count("indexer_budget") + config.count("indexer_compress_ratio") - 1}
        if not config.keys.get("kv_lora_rank"):
            raise ChecksameError(
                "its indexed layers have neither MLA nor an indexer_budget, so no case expresses them"
            )
        return {"top_k": config.count("index_topk")}
    window = config.count("sliding_window")
    # DeepSeek V4's kernels take one list for each query: its window, and then compressed entries.
    if kind == COMPRESSED_TOP_K:
        return {"top_k": window + config.count("index_topk")}
    if kind == COMPRESSED:
        return {"top_k": window + config.count("max_position_embeddings") // 128}
    if causal:
        return {"window_left": window - 1}
    return {"causal": False, "window_left": window // 2, "window_right": window // 2}


def _is_prefix_lm(config: Config) -> bool:
    return config.outer.get("model_type") == "paligemma" or config.flag("prefix_lm")


def _has_spans(kind: str, config: Config) -> bool:
    """Return whether the tokens of an image or a prefix see each other in this layer."""
    if config.keys.get("use_bidirectional_attention") == "vision":
        return kind == WINDOW
    return config.outer.get("model_type") == "gemma3" or _is_prefix_lm(config)


def _scores(kind: str, config: Config, dim: int, always_scale: bool = False) -> dict[str, Any]:
    scale, scores = _scale(kind, config, dim), dict[str, Any]()
    if always_scale or scale != dim**-0.5:
        scores["sm_scale"] = scale
    if config.keys.get("attn_logit_softcapping"):
        scores["logits_soft_cap"] = config.number("attn_logit_softcapping")
    sinks = config.family in families.SINKS or (kind == WINDOW and config.family in families.SINKS_IN_WINDOWS)
    if config.flag(f"add_{'swa' if kind == WINDOW else 'full'}_attention_sink_bias", sinks):
        scores["sinks"] = True
    if config.family == "bloom" or config.flag("alibi"):
        power = config.number("alibi_bias_max", 8) / 8
        factor = scale if config.family == "falcon" else 1  # Falcon scales the bias with the scores
        slopes = standard_slopes(config.count("num_attention_heads"))
        scores["alibi"] = tuple(factor * slope**power for slope in slopes)
    return scores


def _scale(kind: str, config: Config, dim: int) -> float:
    for key in ("attention_multiplier", "softmax_scale"):
        if config.keys.get(key) is not None:
            return config.number(key)
    if config.keys.get("query_pre_attn_scalar") is not None:
        return config.number("query_pre_attn_scalar") ** -0.5
    unscaled = config.family in families.UNSCALED or not config.flag("scale_attn_weights", True)
    scale = 1.0 if unscaled else (dim / 2 if config.family in families.ZAMBA else dim) ** -0.5
    if config.flag("scale_attn_by_inverse_layer_idx"):
        scale /= config.keys["layer_index"] + 1
    if config.keys.get("kv_lora_rank") and config.family not in families.MLA_WITHOUT_YARN_SCALE:
        rope = replace(config, keys=config.get("rope_parameters", dict, {}))
        if rope.keys.get("mscale_all_dim") and rope.keys.get("rope_type", rope.keys.get("type")) != "default":
            scale *= (1 + 0.1 * rope.number("mscale_all_dim") * math.log(max(1, rope.number("factor")))) ** 2
    return scale
