"""Faults that engines have had, each planted in one layer of any transformers model."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

FUSED = "fused"  # an attention implementation that computes in fp32 and rounds once, as kernels do
Fault = Callable[[nn.Module, ExitStack], bool]  # plants itself in a layer, or returns False if it cannot


def _fused(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **given: Any) -> tuple:
    wide = [x.float() for x in (q, k, v)]
    if edit := getattr(module, "edit_inputs", None):
        wide = edit(*wide)
    eager = sys.modules[type(module).__module__].eager_attention_forward
    return eager(module, *wide, mask, **given)[0].to(q.dtype), None


AttentionInterface.register(FUSED, _fused)
AttentionMaskInterface.register(FUSED, eager_mask)


def _first(layer: nn.Module, pattern: str, wanted: Callable[[Any], bool] = lambda module: True) -> Any:
    return next((m for name, m in layer.named_modules() if re.search(pattern, name) and wanted(m)), None)


def _in_attention(edit: Callable[[Tensor, Tensor, Tensor], tuple]) -> Fault:
    """`edit` changes q, k and v, which are [batch, heads, tokens, dim]."""

    def plant(layer: nn.Module, stack: ExitStack) -> bool:
        attention = _first(layer, r"(attn|[aA]ttention)$")
        stack.enter_context(mock.patch.object(attention, "edit_inputs", edit, create=True))
        return True

    return plant


def _newest_slot(value: Callable[[Tensor], Tensor]) -> Fault:
    def edit(q: Tensor, *cache: Tensor) -> tuple:
        decoding = q.shape[2] == 1 < cache[0].shape[2]
        return q, *(torch.cat([x[:, :, :-1], value(x)], 2) if decoding else x for x in cache)

    return _in_attention(edit)


def _wrong_rope_base(layer: nn.Module, stack: ExitStack) -> bool:
    """Rotate q and k on, as a base of 1e6 in place of 1e4 would."""

    def rotated(x: Tensor, keys: int) -> Tensor:
        exponents = -torch.arange(0, x.shape[-1], 2) / x.shape[-1]
        angles = torch.arange(keys - x.shape[2], keys)[:, None] * (1e6**exponents - 1e4**exponents)
        turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([turned.real, turned.imag], -1)

    return _in_attention(lambda q, k, v: (rotated(q, k.shape[2]), rotated(k, k.shape[2]), v))(layer, stack)


def _wrong_epsilon(layer: nn.Module, stack: ExitStack) -> bool:
    """Give the first norm an epsilon of a tenth of a typical token's variance: 5% on its output."""
    fields = ("variance_epsilon", "eps")
    norm = _first(layer, "", lambda module: any(hasattr(module, name) for name in fields))
    name = next(name for name in fields if hasattr(norm, name))
    stack.enter_context(mock.patch.object(norm, name, getattr(norm, name)))

    def before(module: nn.Module, args: tuple) -> None:
        setattr(module, name, 0.1 * float(args[0].float().square().mean(-1).median()))

    stack.enter_context(norm.register_forward_pre_hook(before))
    return True


def _lost_shard(layer: nn.Module, stack: ExitStack) -> bool:
    """Leave one of eight ranks out of the sum in the MLP's last projection."""

    def before(_module: nn.Module, args: tuple) -> tuple:
        return (args[0] * (torch.arange(args[0].shape[-1]) >= args[0].shape[-1] // 8),)

    down = _first(layer, r"(down_proj|4h_to_h|mlp\.c_proj|fc2|\.wo)$")
    return bool(down and stack.enter_context(down.register_forward_pre_hook(before)))


def _wrong_experts(layer: nn.Module, stack: ExitStack) -> bool:
    """Send every token to the experts after those that its router chose."""

    def before(module: Any, args: tuple) -> tuple:
        return tuple(x if x.is_floating_point() else (x + 1) % module.num_experts for x in args)

    experts = _first(layer, r"\.experts$")
    return bool(experts and stack.enter_context(experts.register_forward_pre_hook(before)))


FAULTS: dict[str, Fault] = {
    "v-scale": _in_attention(lambda q, k, v: (q, k, v * 1.1)),
    "softmax-scale": _in_attention(lambda q, k, v: (q * 2**0.5, k, v)),
    "kv-heads": _in_attention(lambda q, k, v: (q, k.flip(1), v.flip(1))),
    "zeroed-slot": _newest_slot(lambda x: torch.zeros_like(x[:, :, -1:])),
    "stale-slot": _newest_slot(lambda x: x[:, :, -2:-1]),
    "rope-base": _wrong_rope_base,
    "norm-epsilon": _wrong_epsilon,
    "lost-shard": _lost_shard,
    "wrong-experts": _wrong_experts,
}


def layers_of(model: Any) -> nn.ModuleList:
    """Return the decoder's layers."""
    owner = model.get_decoder() if model.config.is_encoder_decoder else model
    return next(module for module in owner.modules() if isinstance(module, nn.ModuleList))


@contextmanager
def planted(fault: str | None, model: Any, layer: int) -> Iterator[bool]:
    """Yield whether the model has a place for the fault."""
    with ExitStack() as stack:
        yield fault is None or FAULTS[fault](layers_of(model)[layer], stack)
