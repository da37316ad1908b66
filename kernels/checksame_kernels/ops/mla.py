"""Multi-head latent attention in its absorbed form: all heads share a key of a latent and a RoPE part."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from checksame_kernels.families.settings import (
    MLA_DIMS,
    MLA_LATENT_DIM,
    MLA_ROPE_DIM,
    Operands,
    Settings,
    check_dtypes,
)
from checksame_kernels.ops.library import define, outside_graphs
from checksame_kernels.ops.pools import CacheShape, mla_pools
from checksame_kernels.ops.wrapper import WRAPPERS, Wrapper, check_sinks, checked_window
from checksame_kernels.planning.masks import Masks
from checksame_kernels.planning.page_table import PageTable
from checksame_kernels.runtime.arguments import FP8, check_choice, check_count, check_finite
from checksame_kernels.runtime.launcher import launcher


class MlaAttention(Wrapper):
    """MLA over a paged cache: `plan` once for a batch, then `run` for each layer."""

    @outside_graphs
    def plan(
        self,
        table: PageTable,
        *,
        heads: int,
        dtype: torch.dtype,
        sm_scale: float,
        causal: bool = True,
        splits: int | None = None,
        batch_invariant: bool = False,
        kernel: str = "auto",
        latent_dim: int = MLA_LATENT_DIM,
        rope_dim: int = MLA_ROPE_DIM,
        q_dtype: torch.dtype | None = None,
        kv_dtype: torch.dtype | None = None,
        window_left: int = -1,
        logits_soft_cap: float = 0.0,
    ) -> None:
        """As `PagedAttention.plan`. `sm_scale` has no default: it is the model's, and not 576 ** -0.5."""
        host = self._begin_plan(table)
        check_count("heads", heads)
        check_count("latent_dim", latent_dim)
        check_count("rope_dim", rope_dim, least=0)
        check_choice("(latent_dim, rope_dim)", (latent_dim, rope_dim), [(v, qk - v) for qk, v in MLA_DIMS])
        check_dtypes(dtype, q_dtype or dtype, kv_dtype or dtype)
        check_finite("sm_scale", sm_scale)
        fp8 = {"fp8_cache": kv_dtype == FP8, "fp8_query": q_dtype == FP8}
        settings = Settings(
            Operands(dtype, latent_dim + rope_dim, latent_dim, mla=True, **fp8),
            q_heads=heads,
            kv_heads=1,
            page_size=host.page_size,
            by_address=host.by_address,
            causal=bool(causal),
            sm_scale=sm_scale,
            out_dtype=dtype,
            batch_invariant=bool(batch_invariant),
            kernel=kernel,
            window_left=checked_window(window_left, logits_soft_cap),
            logits_soft_cap=logits_soft_cap or 0.0,
        )
        self._finish_plan(host, settings, splits, Masks())

    def run(
        self,
        q_nope: Tensor,
        q_pe: Tensor,
        ckv: Tensor,
        k_pe: Tensor,
        *,
        sinks: Tensor | None = None,
        q_scale: float = 1.0,
        k_scale: float = 1.0,
        out: Tensor | None = None,
        lse: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Returns the output `[tokens, heads, latent_dim]` and the base-e LSE `[tokens, heads]`.

        The queries are `[tokens, heads, latent_dim or rope_dim]`, the caches `[pages, page_size, the same]`;
        either pair may be views of one tensor. `k_scale` multiplies the cache, as keys and as values.
        """
        inputs = (q_nope, q_pe, sinks, ckv, k_pe)
        if is_compiling():
            out, lse = self._outputs(q_nope.shape[0], out, lse)
            _OPERATOR(self._handle, q_nope, q_pe, ckv, k_pe, sinks, q_scale, k_scale, out, lse)
            return out, lse
        key, tokens = launcher().describe(b"00---00", *inputs, out, lse, q_scale, k_scale)
        if (run := self._find_run(key, tokens)) is None:
            plan = self._current_plan()
            operands = plan.settings.operands
            dims = (operands.v_dim, operands.qk_dim - operands.v_dim)
            check_finite("q_scale", q_scale, positive=True)
            check_finite("k_scale", k_scale, positive=True)
            params = plan.settings.params(k_scale, q_scale)
            params.v_scale = k_scale
            params.q = self._query_rows("q_nope", q_nope, dims[0])
            params.q_pe = self._query_rows("q_pe", q_pe, dims[1], len(q_nope))
            check_sinks(sinks, plan.settings.q_heads, self.device)
            pools = mla_pools(ckv, k_pe, plan.table, CacheShape(1, *dims, [operands.kv_dtype], self.device))
            bindings = {"q_pe.data": "q_pe", "sinks": "sinks"}
            run = plan.runs.keep(key, self._prepare_run(params, bindings, pools, len(q_nope), out, lse))
        return self._launch(run, inputs, tokens, out, lse)


def _run_operator(wrapper: int, *arguments: Any) -> None:
    keywords = dict(zip(("sinks", "q_scale", "k_scale", "out", "lse"), arguments[4:], strict=True))
    WRAPPERS[wrapper].run(*arguments[:4], **keywords)


_OPERATOR = define(
    "mla_attention(SymInt wrapper, Tensor q_nope, Tensor q_pe, Tensor ckv, Tensor k_pe, Tensor? sinks, "
    "float q_scale, float k_scale, Tensor(a!) out, Tensor(b!) lse) -> ()",
    _run_operator,
)
