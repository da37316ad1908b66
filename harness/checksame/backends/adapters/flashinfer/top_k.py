"""Top-k MLA on flashinfer's dense kernel, as servers run it: a list is a page table, on pages of one key."""

import math
from typing import cast

import torch
from packaging.version import Version
from torch import Tensor
from torch.nn.functional import pad

from checksame.backends.adapters.common import ANY_LENGTHS, deliver, dense_output, import_peer, require_gpu
from checksame.backends.adapters.flashinfer.adapter import refusals
from checksame.backends.adapters.flashinfer.call import WORKSPACE_BYTES
from checksame.backends.protocol import Contract, Unavailable
from checksame.problem import Batch, Case


class FlashinferTopK:
    def __init__(self, device: torch.device) -> None:
        require_gpu(device, hopper=True)
        flashinfer = import_peer("flashinfer")
        self.contract, self.version = self.declare(), str(flashinfer.__version__)
        if Version(self.version).release < (0, 7):
            raise Unavailable(f"checksame runs top-k on flashinfer 0.7 and later, not {self.version}")
        workspace = torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=device)
        self._wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(workspace, backend="fa3")
        self._table = flashinfer.mla.MLAPlanMetadata.csr

    @staticmethod
    def declare() -> Contract:
        return Contract(
            **ANY_LENGTHS,
            paged=False,
            mla=True,
            top_k=True,
            repeated_keys=True,
            requires="top_k",
            declines=_unserved,
            lse_base="2",
            empty_lse=-math.inf,
            same_bits=("rerun", "pages"),
        )

    @refusals()
    def plan(self, batch: Batch) -> None:
        """Make each query token a request. The kernel takes no holes, so the lists are compacted here."""
        slots = cast(Tensor, batch.topk_slots)
        live = (slots >= 0) & (torch.arange(slots.shape[1], device=batch.device) < batch.topk_lens[:, None])
        rows = slots // batch.page_size * _rows_per_page(batch) + slots % batch.page_size
        lens = live.sum(1, dtype=torch.int32).cpu()
        qo_indptr = torch.arange(len(lens) + 1, dtype=torch.int32)
        self._wrapper.plan(
            metadata=self._table(qo_indptr, pad(lens.cumsum(0, dtype=torch.int32), (1, 0)), rows[live], lens),
            num_heads=batch.q_heads,
            head_dim_ckv=batch.v_dim,
            head_dim_kpe=batch.qk_dim - batch.v_dim,
            page_size=1,
            causal=False,
            sm_scale=batch.sm_scale,
            q_data_type=batch.dtype,
            kv_data_type=batch.dtype,
            query_layout="split",
            kv_cache_layout="split",
            lse_mode="base2",
        )

    @refusals()
    def run(self, batch: Batch, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
        rows = (len(batch.k_cache) - 1) * _rows_per_page(batch) + batch.page_size
        pages = batch.k_cache.as_strided((rows, 1, batch.qk_dim), (batch.qk_dim, batch.qk_dim, 1))
        result, lse = self._wrapper.run(
            query=(batch.q_nope, batch.q_pe),
            kv_cache=pages.tensor_split([batch.v_dim], dim=-1),
            out=dense_output(batch, out),
            return_lse=True,
        )
        return deliver(result, out), lse


def _rows_per_page(batch: Batch) -> int:
    """Return the cache's page stride in rows. That includes other layers, and padding between the pages."""
    return batch.k_cache.stride(0) // batch.qk_dim


def _unserved(case: Case) -> str | None:
    if case.pools != 1 or case.page_padding % case.qk_dim:
        return "needs the cache as one matrix: one pool, and a page stride of whole rows"
    return None if case.total_queries else "needs a query"
