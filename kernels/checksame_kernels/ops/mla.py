"""Multi-head latent attention in its absorbed form: all heads share one key of 512 + 64 channels."""

import torch
from torch import Tensor
from torch.compiler import is_compiling

from checksame_kernels.families.settings import MLA_LATENT_DIM, MLA_ROPE_DIM, Operands, Settings
from checksame_kernels.ops.library import define, outside_graphs
from checksame_kernels.ops.pools import mla_pools
from checksame_kernels.ops.wrapper import WRAPPERS, Wrapper
from checksame_kernels.planning.masks import Masks
from checksame_kernels.planning.page_table import PageTable
from checksame_kernels.runtime.arguments import HALF_DTYPES, check_choice, check_count, check_finite
from checksame_kernels.runtime.launcher import launcher


def mla_operands(dtype: torch.dtype) -> Operands:
    return Operands(dtype, MLA_LATENT_DIM + MLA_ROPE_DIM, MLA_LATENT_DIM, mla=True)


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
    ) -> None:
        """As `PagedAttention.plan`. `sm_scale` has no default: it is the model's, and not 576 ** -0.5."""
        host = self._begin_plan(table)
        check_count("heads", heads)
        check_choice("dtype", dtype, HALF_DTYPES)
        check_finite("sm_scale", sm_scale)
        settings = Settings(
            mla_operands(dtype),
            q_heads=heads,
            kv_heads=1,
            page_size=host.page_size,
            by_address=host.by_address,
            causal=bool(causal),
            sm_scale=sm_scale,
            out_dtype=dtype,
            batch_invariant=bool(batch_invariant),
            kernel=kernel,
        )
        self._finish_plan(host, settings, splits, Masks())

    def run(
        self,
        q_nope: Tensor,
        q_pe: Tensor,
        ckv: Tensor,
        k_pe: Tensor,
        *,
        out: Tensor | None = None,
        lse: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Returns the output `[tokens, heads, 512]` and the base-e LSE `[tokens, heads]`.

        The queries are `[tokens, heads, 512 or 64]`, the caches `[pages, page_size, 512 or 64]`; either pair
        may be views of one tensor.
        """
        if is_compiling():
            out, lse = self._outputs(q_nope.shape[0], out, lse)
            _OPERATOR(self._handle, q_nope, q_pe, ckv, k_pe, out, lse)
            return out, lse
        key, tokens = launcher().describe(b"0000", q_nope, q_pe, out, lse, ckv, k_pe)
        if (run := self._find_run(key, tokens)) is None:
            plan = self._current_plan()
            params = plan.settings.params()
            params.q = self._query_rows("q_nope", q_nope, MLA_LATENT_DIM)
            params.q_pe = self._query_rows("q_pe", q_pe, MLA_ROPE_DIM, len(q_nope))
            pools = mla_pools(ckv, k_pe, plan.table, plan.settings.operands.dtype, self.device)
            run = self._prepare_run(params, {"q_pe.data": "extra"}, pools, len(q_nope), out, lse)
            plan.runs.keep(key, run)
        return self._launch(run, (q_nope, q_pe, ckv, k_pe), tokens, out, lse)


def _run_operator(wrapper: int, *tensors: Tensor) -> None:
    *inputs, out, lse = tensors
    WRAPPERS[wrapper].run(*inputs, out=out, lse=lse)


_OPERATOR = define(
    "mla_attention(SymInt wrapper, Tensor q_nope, Tensor q_pe, Tensor ckv, Tensor k_pe, "
    "Tensor(a!) out, Tensor(b!) lse) -> ()",
    _run_operator,
)
