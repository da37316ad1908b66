"""Loads a Hugging Face config, and completes its text model's keys with the defaults of its model type."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from checksame.errors import ChecksameError
from checksame.models.families import REFUSED, SAME_AS
from checksame.schema import Schema, read_text

_NESTED = ("text_config", "llm_config", "language_config", "thinker_config")
# Older and private spellings of the keys that are read. The first that a config has counts.
_SPELLINGS = {
    "hidden_size": ("n_embd", "n_embed", "d_model"),
    "num_hidden_layers": ("decoder_layers", "n_layer", "n_layers", "num_layers"),
    "num_attention_heads": ("decoder_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads"),
    "num_key_value_heads": ("kv_n_heads", "num_kv_heads"),
    "head_dim": ("attention_head_dim", "kv_channels"),
    "layer_types": ("layers_block_type", "attention_layers", "block_types"),
    "sliding_window": ("attention_window_size", "local_attention_window", "window_size"),
    "rope_parameters": ("rope_scaling",),
}
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


@dataclass(frozen=True)
class Config:
    """The keys of a text model. Each getter raises a ChecksameError that names a missing or unfit key."""

    keys: Mapping[str, Any]  # with the defaults filled in
    given: Mapping[str, Any]  # the file's own
    family: str  # the model type whose attention it has; empty if the file names no model
    outer: Mapping[str, Any]  # the whole file, which differs in a multimodal model

    def overridden(self, keys: Mapping[str, Any]) -> "Config":
        return replace(self, keys={**self.keys, **keys})

    def get(self, key: str, hint: Any, default: Any = None) -> Any:
        value = self.keys.get(key)
        return default if value is None else Schema().value(value, hint, key)

    def flag(self, key: str, default: bool = False) -> bool:
        return self.get(key, bool, default)

    def count(self, key: str, default: int | None = None) -> int:
        return self._positive(key, int, default)

    def number(self, key: str, default: float | None = None) -> float:
        return self._positive(key, float, default)

    def _positive(self, key: str, hint: type, default: float | None) -> Any:
        if (value := self.get(key, hint, default)) is None:
            raise ChecksameError(f"it has no {key}")
        if not 0 < value < math.inf:
            raise ChecksameError(f"{key} must be positive, not {value}")
        return value


@cache
def defaults() -> dict[str, Any]:
    """By model type: the defaults of its keys, or for a multimodal model the type of its text model."""
    return json.loads(files(__package__).joinpath("defaults.json").read_bytes())


def locate(model: str) -> Path:
    """Return the config.json that a file's path, a folder or a name on the Hugging Face Hub stands for."""
    path = Path(model).expanduser()
    if path.is_dir():
        return path / "config.json"
    if path.exists() or path.suffix.lower() == ".json" or not _HUB_NAME.fullmatch(model):
        return path
    try:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(model, "config.json"))
    except ImportError:
        reason = "a model's name needs `pip install huggingface_hub`"
    except Exception as error:  # the Hub's errors have no common class
        reason = f"the Hub gives no config.json for that name: {' '.join(str(error).split())[:300]}"
    raise ChecksameError(f"there is no file or folder {model}, and {reason}")


def read_json(path: Path) -> dict[str, Any]:
    try:
        document = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise ChecksameError(f"{path} is not JSON: {error}") from None
    if not isinstance(document, dict):
        raise ChecksameError(f"{path} is no model config: it holds no JSON object")
    return document


def text_config(outer: Mapping[str, Any]) -> Config:
    inner, family = outer, _family(outer, lenient=any(outer.get(key) for key in _NESTED))
    while nested := next((inner[key] for key in _NESTED if isinstance(inner.get(key), dict)), None):
        deeper = any(nested.get(key) for key in _NESTED)
        inner, family = nested, _family(nested, lenient=deeper) or family
    given = respelled(inner)
    if isinstance(text_type := defaults().get(family), str):
        if inner is outer and "num_attention_heads" not in given:
            raise ChecksameError("it has no text_config")
        family = text_type
    if not family and "model_type" in outer:
        raise ChecksameError("it does not name the model_type of its text model")
    return Config({**defaults().get(family, {}), **given}, given, family, outer)


def respelled(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys in their usual spelling. MPT and DBRX keep some in `attn_config`."""
    nested = keys.get("attn_config")
    keys = {**(nested if isinstance(nested, dict) else {}), **keys}
    for usual, others in _SPELLINGS.items():
        values = [keys.pop(key) for key in (usual, *others) if key in keys]
        if values:
            keys[usual] = next((value for value in values if value is not None), None)
    return keys


def _family(keys: Mapping[str, Any], lenient: bool) -> str:
    """Return the model type: from `model_type`, or else, as servers do, from a class in `architectures`."""
    kind = Schema().value(keys.get("model_type") or "", str, "model_type")
    if kind in REFUSED:
        raise ChecksameError(f"{kind} {REFUSED[kind]}")
    if (family := SAME_AS.get(kind, kind)) in defaults():
        return family
    classes = Schema().value(keys.get("architectures") or (), tuple[str, ...], "architectures")
    by_class = {re.sub("[_-]", "", name) + "forcausallm": name for name in defaults()}
    if named := next(filter(None, (by_class.get(name.lower().replace("_", "")) for name in classes)), ""):
        return named
    if (kind or classes) and not lenient:
        raise ChecksameError(
            f"the model type {kind or classes[0]!r} is unknown, and a model's code can have sinks, ALiBi "
            "or a scale that its config does not show. If the keys say all, delete model_type and "
            "architectures from a copy"
        )
    return ""
