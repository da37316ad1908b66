"""flashinfer's paged prefill and MLA wrappers, in the fa2 or the fa3 template."""

import torch
from torch import Tensor

from checksame.backends.adapters.common import ANY_LENGTHS, deliver, dense_output, on_host
from checksame.backends.adapters.flashinfer_base import FlashinferBase, other_rope, plan_options, refusals
from checksame.backends.protocol import Contract
from checksame.problem import Batch
from checksame.problem.case import MLA_LATENT_DIM, MLA_ROPE_DIM


class FlashinferPrefill(FlashinferBase):
    def __init__(self, device: torch.device, template: str = "fa2") -> None:
        super().__init__(device, hopper=template == "fa3")
        self.contract, self._template = self.declare(template), template

    @staticmethod
    def declare(template: str = "fa2") -> Contract:
        fa2 = template == "fa2"
        return Contract(
            # Paged fa3 wants the same strides for K and V, which rules out 192/128.
            head_dims=(64, 128, 192, 256, (192, 128)) if fa2 else (64, 128, 256),
            declines=other_rope,
            **ANY_LENGTHS,
            mla=True,
            window=True,
            soft_cap=True,
            rope=fa2,
            fp8_cache=fa2,  # fa3 takes one only under fp8 queries
            hnd=True,
            lse_base="2",
            same_bits=("rerun", "pages"),
        )

    def plan(self, batch: Batch) -> None:
        with refusals():
            if batch.case.kind == "mla":
                self._plan_mla(batch)
            else:
                self._plan_paged(batch)

    def _graph_buffers(self, batch: Batch, tables: dict[str, Tensor]) -> dict[str, Tensor]:
        if batch.case.kind == "mla":
            same = {name: tables[name] for name in ("qo_indptr", "kv_indptr", "kv_indices")}
            return {**same, "kv_len_arr": tables["kv_lens"]}
        paged = {
            f"paged_{name}_buf": tables[name] for name in ("kv_indptr", "kv_indices", "kv_last_page_len")
        }
        return {**paged, "qo_indptr_buf": tables["qo_indptr"]}

    def _plan_paged(self, batch: Batch) -> None:
        host, wrapper_class = batch.host, self._flashinfer.BatchPrefillWithPagedKVCacheWrapper
        self._planned = self._wrapper(
            batch.layout, wrapper_class, kv_layout=batch.layout, backend=self._template
        )
        qo_indptr, kv_indptr, last_page_len = on_host(host.qo_indptr, host.kv_indptr, host.kv_last_page_len)
        self._planned.plan(
            *(qo_indptr, kv_indptr, batch.kv_indices, last_page_len),
            *(batch.q_heads, batch.kv_heads, batch.qk_dim, batch.page_size),
            head_dim_vo=batch.v_dim,
            causal=batch.causal,
            **plan_options(batch),
        )

    def _plan_mla(self, batch: Batch) -> None:
        host, mla = batch.host, self._flashinfer.mla
        self._planned = self._wrapper("mla", mla.BatchMLAPagedAttentionWrapper, backend=self._template)
        qo_indptr, kv_indptr, kv_lens = on_host(host.qo_indptr, host.kv_indptr, host.kv_lens)
        self._planned.plan(
            metadata=mla.MLAPlanMetadata.csr(qo_indptr, kv_indptr, batch.kv_indices, kv_lens),
            num_heads=batch.q_heads,
            head_dim_ckv=MLA_LATENT_DIM,
            head_dim_kpe=MLA_ROPE_DIM,
            page_size=batch.page_size,
            causal=batch.causal,
            sm_scale=batch.sm_scale,
            q_data_type=batch.dtype,
            kv_data_type=batch.kv_dtype,
            query_layout="split",
            kv_cache_layout="split",
            lse_mode="base2",
        )

    def run(self, batch: Batch, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
        if batch.case.kind != "mla":
            return super().run(batch, out)
        result, lse = self._planned.run(
            query=(batch.q_nope, batch.q_pe),
            kv_cache=(batch.ckv, batch.k_pe),
            out=dense_output(batch, out),
            return_lse=True,
        )
        return deliver(result, out), lse
