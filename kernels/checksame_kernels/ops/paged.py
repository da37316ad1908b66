"""Paged attention: prefill, decode, and batches that mix them."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from checksame_kernels.families.settings import HEAD_DIMS, Operands, Rope, Settings, check_dtypes, check_rope
from checksame_kernels.ops.library import define, outside_graphs
from checksame_kernels.ops.pools import CacheShape, PointerPages, kv_pools
from checksame_kernels.ops.wrapper import WRAPPERS, PreparedRun, Wrapper, check_sinks, checked_window
from checksame_kernels.planning.masks import Masks
from checksame_kernels.planning.page_table import PageTable
from checksame_kernels.runtime.arguments import (
    FP8,
    check_choice,
    check_count,
    check_finite,
)
from checksame_kernels.runtime.launcher import launcher

_SCALES = ("q_scale", "k_scale", "v_scale", "out_scale")


class PagedAttention(Wrapper):
    """Attention over a paged KV cache: `plan` once for a batch, then `run` for each layer."""

    @outside_graphs
    def plan(
        self,
        table: PageTable,
        *,
        q_heads: int,
        kv_heads: int,
        qk_dim: int,
        dtype: torch.dtype,
        v_dim: int | None = None,
        kv_dtype: torch.dtype | None = None,
        out_dtype: torch.dtype | None = None,
        causal: bool = True,
        sm_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float = 0.0,
        rope: Rope | None = None,
        splits: int | None = None,
        batch_invariant: bool = False,
        kernel: str = "auto",
        window_right: int = -1,
        chunk_size: int = 0,
        spans: Tensor | None = None,
        clamp_spans: bool = False,
        tree_parents: Tensor | None = None,
        custom_mask: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        q_dtype: torch.dtype | None = None,
    ) -> None:
        """Checks and copies the page table and the masks, and schedules the batch for any number of runs.

        Query j of m has the position p = keys - m + j. It sees the key k if k <= p (when `causal`),
        p - `window_left` <= k <= p + `window_right` (-1 for no limit), and both lie in one chunk of
        `chunk_size` (0 for no chunks); or else if both lie in one of the request's `spans`.
        `tree_parents` and `custom_mask` hide further keys, and the latter turns `causal` off.
        docs/kernels.md defines them all.

        `splits` forces that many split-KV parts, or as many as there are key tiles. `batch_invariant` gives
        a request the same bits whatever else is in the batch.
        """
        host = self._begin_plan(table)
        masks = Masks(window_right, chunk_size, spans, clamp_spans, tree_parents, custom_mask, alibi_slopes)
        causal = bool(causal) and custom_mask is None
        # A graph that holds the general-mask kernel serves plans without masks too.
        captured = self._buffers.captured
        general_masks = masks.in_use(causal) or bool(captured and captured.settings.operands.general_masks)
        shape = (q_heads, kv_heads, qk_dim, qk_dim if v_dim is None else v_dim)
        storage = (
            dtype,
            q_dtype or dtype,
            kv_dtype or dtype,
            out_dtype or dtype,
            host.page_size,
            host.by_address,
        )
        options = (
            causal,
            sm_scale,
            window_left,
            logits_soft_cap or 0.0,
            rope,
            bool(batch_invariant),
            kernel,
            general_masks,
        )
        try:
            settings = _settings(*shape, *storage, *options)
        except TypeError:  # an argument that cannot be hashed, which the checks will name
            settings = _settings.__wrapped__(*shape, *storage, *options)
        self._finish_plan(host, settings, splits, masks)

    def run(
        self,
        q: Tensor,
        k_cache: Tensor | PointerPages,
        v_cache: Tensor | None = None,
        layout: str = "NHD",
        *,
        sinks: Tensor | None = None,
        q_scale: float = 1.0,
        k_scale: float = 1.0,
        v_scale: float = 1.0,
        out_scale: float = 1.0,
        out: Tensor | None = None,
        lse: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Returns the output `[tokens, q_heads, v_dim]` and the base-e LSE `[tokens, q_heads]`.

        Without `v_cache`, `k_cache` holds both as `[pages, 2, ...]`. It never synchronises or compiles, and
        given `out` and `lse` it allocates nothing. A row that sees no key gives 0 and -inf.
        """
        cache, layer = (k_cache.page, k_cache.layer) if isinstance(k_cache, PointerPages) else (k_cache, None)
        scales = (q_scale, k_scale, v_scale, out_scale)
        if is_compiling():
            out, lse = self._outputs(q.shape[0], out, lse)
            _OPERATOR(self._handle, q, cache, layer, v_cache, layout, sinks, *scales, out, lse)
            return out, lse
        key, tokens = launcher().describe(
            b"000", q, out, lse, cache, v_cache, sinks, cache is k_cache, layer, layout, *scales
        )
        if (run := self._find_run(key, tokens)) is None:
            run = self._check_run(q, k_cache, v_cache, layout, sinks, *scales, out, lse)
            self._current_plan().runs.keep(key, run)
        return self._launch(run, (q, None, sinks, cache, v_cache), tokens, out, lse)

    def _check_run(
        self,
        q: Tensor,
        k_cache: Tensor | PointerPages,
        v_cache: Tensor | None,
        layout: str,
        sinks: Tensor | None,
        q_scale: float,
        k_scale: float,
        v_scale: float,
        out_scale: float,
        out: Tensor | None,
        lse: Tensor | None,
    ) -> PreparedRun:
        """Checks the arguments of `run`, and prepares a launch that calls with the same layout reuse."""
        plan = self._current_plan()
        settings, operands = plan.settings, plan.settings.operands
        for name, scale in zip(_SCALES, (q_scale, k_scale, v_scale, out_scale), strict=True):
            check_finite(name, scale, positive=True)
        if out_scale != 1 and settings.out_dtype != FP8:
            raise ValueError(
                f"out_scale is {out_scale}, but only an fp8 output is scaled: plan with out_dtype"
            )

        params = settings.params(k_scale, q_scale)
        params.q = self._query_rows("q", q, operands.qk_dim)
        params.v_scale, params.out_scale = v_scale, out_scale
        check_sinks(sinks, settings.q_heads, self.device)
        shape = CacheShape(
            settings.kv_heads, operands.qk_dim, operands.v_dim, [operands.kv_dtype], self.device
        )
        pools = kv_pools(k_cache, v_cache, layout, plan.table, shape)
        return self._prepare_run(params, {"sinks": "sinks"}, pools, len(q), out, lse)


@lru_cache(maxsize=256, typed=True)  # a server plans with the same arguments at every step
def _settings(
    q_heads: int,
    kv_heads: int,
    qk_dim: int,
    v_dim: int,
    dtype: torch.dtype,
    q_dtype: torch.dtype,
    kv_dtype: torch.dtype,
    out_dtype: torch.dtype,
    page_size: int,
    by_address: bool,
    causal: bool,
    sm_scale: float | None,
    window_left: int,
    logits_soft_cap: float,
    rope: Rope | None,
    batch_invariant: bool,
    kernel: str,
    general_masks: bool,
) -> Settings:
    """Checks the arguments of `plan`."""
    check_count("q_heads", q_heads)
    check_count("kv_heads", kv_heads)
    if q_heads % kv_heads:
        raise ValueError(f"q_heads is {q_heads}, which is no multiple of kv_heads, {kv_heads}")
    check_choice("(qk_dim, v_dim)", (qk_dim, v_dim), HEAD_DIMS)
    check_count("qk_dim", qk_dim)
    check_count("v_dim", v_dim)
    check_dtypes(dtype, q_dtype, kv_dtype)
    check_choice("out_dtype", out_dtype, (dtype, FP8))
    sm_scale = qk_dim**-0.5 if sm_scale is None else sm_scale
    check_finite("sm_scale", sm_scale)
    window_left = checked_window(window_left, logits_soft_cap)
    check_rope(rope, qk_dim)

    return Settings(
        Operands(
            dtype,
            qk_dim,
            v_dim,
            fp8_cache=kv_dtype == FP8,
            fused_rope=rope is not None,
            general_masks=general_masks,
            fp8_query=q_dtype == FP8,
        ),
        q_heads=q_heads,
        kv_heads=kv_heads,
        page_size=page_size,
        by_address=by_address,
        causal=causal,
        sm_scale=sm_scale,
        out_dtype=out_dtype,
        batch_invariant=batch_invariant,
        kernel=kernel,
        window_left=window_left,
        logits_soft_cap=logits_soft_cap,
        rope=rope,
    )


def _run_operator(wrapper: int, q: Tensor, cache: Tensor, layer: int | None, *arguments: Any) -> None:
    """Implements the torch operator for `PagedAttention.run`. With a `layer`, `cache` is a pointer page."""
    v_cache, layout, *rest = arguments
    keywords = dict(zip(("sinks", *_SCALES, "out", "lse"), rest, strict=True))
    WRAPPERS[wrapper].run(
        q, cache if layer is None else PointerPages(cache, layer), v_cache, layout, **keywords
    )


_OPERATOR = define(
    "paged_attention(SymInt wrapper, Tensor q, Tensor k_cache, SymInt? layer, Tensor? v_cache, str layout, "
    "Tensor? sinks, float q_scale, float k_scale, float v_scale, float out_scale, "
    "Tensor(a!) out, Tensor(b!) lse) -> ()",
    _run_operator,
)
