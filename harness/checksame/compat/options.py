"""`Options` and `attend` of release 0.1.0, on top of `Attention` and `truth_of`."""

from collections.abc import Sequence
from dataclasses import dataclass, fields

from checksame.attention import Attention
from checksame.attention.building import features_in
from checksame.basics.tensors import FP8
from checksame.errors import require
from checksame.problem import Case, Rope, Tokens
from checksame.reference import Call, Rounding, Truth, truth_of
from checksame.reference.blocks import Budget


@dataclass(frozen=True)
class Options:
    scale: float
    causal: bool = True
    window_left: int = -1
    logits_soft_cap: float = 0.0
    rope: Rope | None = None
    k_scale: float = 1.0
    v_scale: float = 1.0

    @classmethod
    def of(cls, case: Case) -> "Options":
        keys = [item.name for item in fields(cls)]
        for feature in case.attention.features:
            held = feature.off().keys() & {*keys, "sinks", "fp8_out"}
            require(held, f"Options cannot describe {feature.name}; use Call.of(case) and truth_of")
        return cls(*(getattr(case, key) for key in keys))


def call_of(
    tokens: Tokens,
    qo_lens: Sequence[int],
    kv_lens: Sequence[int],
    options: Options,
    rounding: Rounding | None,
    out_scale: float | None = None,
) -> Call:
    keys = {**vars(options), "window_left": max(options.window_left, -1), "sinks": tokens.sinks is not None}
    keys["fp8_cache"] = tokens.k.dtype == FP8 or (options.k_scale, options.v_scale) != (1, 1)
    if out_scale is not None:
        keys |= {"fp8_out": True, "out_scale": out_scale}
    attention = Attention(options.scale, features_in(keys))
    return Call(tokens, qo_lens, kv_lens, attention, rounding or Rounding.worst_case(tokens))


def attend(
    tokens: Tokens,
    qo_lens: Sequence[int],
    kv_lens: Sequence[int],
    options: Options,
    rounding: Rounding | None = None,
    budget: Budget | None = None,
) -> Truth:
    return truth_of(call_of(tokens, qo_lens, kv_lens, options, rounding), budget)
