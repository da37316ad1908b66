"""Any backend as an attention implementation of transformers. Each call lays K and V out on pages."""

from collections.abc import Mapping
from itertools import count
from typing import Any

import torch
from torch import Tensor

from checksame.attention.description import UNUSED_ARGUMENTS
from checksame.backends import Unsupported
from checksame.backends.kernel import Backend, KernelError
from checksame.backends.registry import resolve
from checksame.basics.tensors import DTYPES
from checksame.errors import ChecksameError
from checksame.problem import Batch, Case, Request, Tokens
from checksame.recording.masks import features_of, visible_keys
from checksame.recording.recorder import Result, current_recorder

_TABLE = ("qo_indptr", "kv_indptr", "kv_indices", "kv_last_page_len")
_numbers = count()
_DTYPE_NAMES: dict[torch.dtype, Any] = {dtype: name for name, dtype in DTYPES.items()}


def register_attention(
    backend: Any, name: str | None = None, *, layers: Mapping[int, Any] | None = None, page_size: int = 16
) -> str:
    """Register a backend with transformers, and return the name for `attn_implementation`.

    `layers` puts other backends into some layers.
    A backend is anything that `--backend` takes, or the function or class itself.
    """
    try:
        from transformers import AttentionInterface, AttentionMaskInterface
        from transformers.masking_utils import sdpa_mask
    except ImportError as error:
        raise ChecksameError("this needs transformers: pip install 'checksame[transformers]'") from error

    def whole_mask(*args: Any, **kwargs: Any) -> Tensor | None:
        return sdpa_mask(*args, **{**kwargs, "allow_is_causal_skip": False})

    name = name or f"checksame_{next(_numbers)}"  # transformers reads "flash", "/" and ":" in a name
    AttentionInterface.register(name, _Attention(backend, dict(layers or {}), page_size))
    AttentionMaskInterface.register(name, whole_mask)
    return name


class _Attention:
    def __init__(self, default: Any, layers: dict[int, Any], page_size: int) -> None:
        self._default, self._layers, self._page_size = default, layers, page_size
        self._started: dict[tuple[int | None, torch.device], Backend] = {}

    def __call__(
        self,
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        **given: Any,
    ) -> tuple[Tensor, None]:
        """Run attention on [batch, heads, tokens, dim], and return [batch, tokens, heads, dim]."""
        _check(query, given)
        (size, heads, rows, _), layer = query.shape, getattr(module, "layer_idx", None)
        causal = given.get("is_causal")
        causal = bool(getattr(module, "is_causal", True) if causal is None else causal)
        queries, keys, masks = features_of(
            visible_keys(attention_mask, size, rows, key.shape[2], causal), causal
        )
        live_queries, live_keys = queries.to(query.device), keys.to(query.device)
        sinks = given.get("s_aux")
        case = Case(
            tuple(map(Request, queries.sum(1).tolist(), keys.sum(1).tolist())),
            q_heads=heads,
            kv_heads=key.shape[1],
            head_dim=query.shape[3],
            v_head_dim=value.shape[3],
            dtype=_DTYPE_NAMES[query.dtype],
            sm_scale=given.get("scaling"),
            logits_soft_cap=given.get("softcap") or 0.0,
            sinks=sinks is not None,
            page_size=self._page_size,
            page_order="shuffled",
            **masks,
        )
        k, v = (x.detach().transpose(1, 2)[live_keys].to(query.dtype) for x in (key, value))
        q = query.detach().transpose(1, 2)[live_queries]
        batch = Batch(case, tokens=Tokens(q, k, v, None if sinks is None else sinks.detach().float()))
        out = query.new_zeros(size, rows, heads, value.shape[3])
        out[live_queries] = self._run(batch, layer).to(out.dtype)
        return out, None

    def _run(self, batch: Batch, layer: int | None) -> Tensor:
        own = layer if layer in self._layers else None
        if (own, batch.device) not in self._started:
            spec = self._default if own is None else self._layers[own]
            self._started[own, batch.device] = resolve([spec], batch.device).backends[0]
        backend, result = self._started[own, batch.device], _record(batch, layer)
        try:
            if reason := backend.contract.refusal(batch.case):
                raise Unsupported(reason)
            backend.plan(batch)
            out = backend.run(batch).out
        except (Unsupported, KernelError) as error:
            raise ChecksameError(f"{backend.name} cannot serve layer {layer}: {error}") from error
        result(out)
        return out


def _check(query: Tensor, given: Mapping[str, Any]) -> None:
    if query.dtype not in _DTYPE_NAMES:
        raise ChecksameError(
            f"backends take fp16, bf16 or fp32, not {query.dtype}: load the model with such a dtype"
        )
    if given.get("dropout"):
        raise ChecksameError("backends have no dropout: call model.eval()")
    for name in ("position_bias", "head_mask", "alibi"):
        if given.get(name) is not None:
            raise ChecksameError(f"backends take no {name}")


def _record(batch: Batch, layer: int | None) -> Result:
    """Record the call's inputs. This comes before the run, which may write to them."""
    if (recorder := current_recorder()) is None:
        return lambda out: None
    return recorder.attention(
        *(batch.q, batch.k_cache, batch.v_cache),
        layer=layer,
        whole_cache=True,
        **{name: getattr(batch, name) for name in (*UNUSED_ARGUMENTS, "sm_scale", *_TABLE)},
    )
