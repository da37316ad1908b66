"""flash_attn_varlen_func, in its four builds. FA3 also serves MLA, with q_nope as its q_v."""

import copy
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from checksame.backends.adapters.common import (
    ANY_LENGTHS,
    caches_by_slot,
    deliver,
    import_peer,
    require_gpu,
    version_of,
)
from checksame.backends.adapters.graphs import Graph, Padding, Replay, over_static_tables
from checksame.backends.protocol import Capacity, Contract, Unavailable, Unsupported
from checksame.problem import Batch, Case
from checksame.problem.case import MLA_LATENT_DIM, MLA_ROPE_DIM

# In order of preference: the module, and what the page size must be a multiple of.
_BUILDS = {
    "vllm-fa3": ("vllm.vllm_flash_attn", 1),
    "vllm-fa2": ("vllm.vllm_flash_attn", 16),
    "standalone": ("vllm_flash_attn", 16),
    "upstream": ("flash_attn", 256),
}
_MOST_SPLITS = 256


class FlashAttn:
    def __init__(self, device: torch.device, build: str | None = None, paged: bool = True) -> None:
        require_gpu(device)
        self._build, self._module = (build, _load(build, device)) if build else _load_first(device)
        self._paged, self._fa3 = paged, self._build == "vllm-fa3"
        self.contract = self.declare(self._build, paged)
        package = self._module.__name__.partition(".")[0]
        self.version = f"{package} {version_of(package)}, FA{3 if self._fa3 else 2}"
        self._planned: dict[str, Any] = {}

    @staticmethod
    def declare(build: str = "vllm-fa3", paged: bool = True) -> Contract:
        fa3, dims = build == "vllm-fa3", range(8, 257, 8)
        return Contract(
            head_dims=(*dims, (192, 128)) if fa3 else dims,
            page_multiple=_BUILDS[build][1] if paged else 1,
            declines=_unserved_sinks,
            **ANY_LENGTHS,
            mla=fa3,
            window=True,
            soft_cap=True,
            sinks=fa3,
            hnd=True,
            pointers=not paged,
            empty_lse=None,  # an infinity, whose sign depends on whether the request was split
            same_bits=("rerun", "pages"),
        )

    @staticmethod
    def captures(build: str = "vllm-fa3", paged: bool = True) -> bool:
        return paged and build == "vllm-fa3"

    def plan(self, batch: Batch) -> None:
        self._planned = {
            "cu_seqlens_q": batch.qo_indptr,
            "max_seqlen_q": batch.max_qo_len,
            "max_seqlen_k": max(1, batch.max_kv_len),
            "causal": batch.causal,
            "window_size": (batch.window_left, 0 if batch.causal and batch.window_left >= 0 else -1),
        }
        if not self._fa3:
            return
        if batch.sinks is not None and not torch.equal(batch.sinks, batch.sinks.bfloat16().float()):
            raise Unsupported("takes sinks in bf16, which cannot hold these")
        self._planned["num_splits"] = min(batch.case.splits, _MOST_SPLITS)  # 0: chosen on the device
        if self._paged:
            self._planned["scheduler_metadata"] = self._module.get_scheduler_metadata(
                batch_size=len(batch.kv_lens),
                num_heads_q=batch.q_heads,
                num_heads_kv=batch.kv_heads,
                headdim=MLA_ROPE_DIM if batch.case.kind == "mla" else batch.qk_dim,
                headdim_v=batch.v_dim,
                cache_seqlens=batch.kv_lens,
                qkv_dtype=batch.dtype,
                page_size=batch.page_size,
                has_softcap=batch.logits_soft_cap > 0,
                **self._planned,
            )

    def capture(self, batch: Batch, capacity: Capacity) -> Replay:
        if not self.captures(self._build, self._paged):
            raise Unsupported("only paged FA3 is captured in graphs")
        static_batch, refill = over_static_tables(batch, Padding(capacity, batch.page_size))
        static = copy.copy(self)
        static.plan(static_batch)
        del static._planned["scheduler_metadata"]  # so the graph itself schedules, from the live lengths
        return Graph(static_batch, refill, static.run)

    def run(self, batch: Batch, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
        arguments = {**self._planned, **self._tensors(batch), "cu_seqlens_q": batch.qo_indptr}
        arguments.update(softmax_scale=batch.sm_scale, softcap=float(batch.logits_soft_cap))
        if self._build.startswith("vllm"):
            arguments.update(return_softmax_lse=True, fa_version=3 if self._fa3 else 2)
        else:
            arguments.update(return_attn_probs=True)  # without dropout it only adds the LSE
        if self._build != "upstream":
            arguments.update(out=out)
        result, lse, *_ = self._module.flash_attn_varlen_func(**arguments)
        return deliver(result, out), lse.T  # from [heads, queries]

    def _tensors(self, batch: Batch) -> dict[str, Tensor]:
        mla = batch.case.kind == "mla"
        tensors = {"q": batch.q_pe, "q_v": batch.q_nope} if mla else {"q": batch.q}
        if batch.sinks is not None:
            tensors["s_aux"] = batch.sinks.bfloat16()
        if not self._paged:
            k, v = batch.unpaged()
            return {
                **tensors,
                "k": k[..., MLA_LATENT_DIM:] if mla else k,
                "v": v,
                "cu_seqlens_k": batch.cu_seqlens_k,
            }
        k, v = (batch.k_pe[:, :, None], batch.ckv[:, :, None]) if mla else caches_by_slot(batch)
        lengths = (
            {"seqused_k": batch.kv_lens}
            if self._build.startswith("vllm")
            else {"cu_seqlens_k": batch.cu_seqlens_k}
        )
        return {**tensors, **lengths, "k": k, "v": v, "block_table": batch.block_table}


def _unserved_sinks(case: Case) -> str | None:
    if case.sinks and (case.q_heads > 64 or case.qk_dim != case.v_dim):
        return "takes sinks only for at most 64 heads, with equal K and V head dims"
    return None


def _load(build: str, device: torch.device) -> ModuleType:
    require_gpu(device, hopper=build == "vllm-fa3")
    module = import_peer(_BUILDS[build][0])
    generation = build.removeprefix("vllm-").upper()
    if build.startswith("vllm") and not getattr(module.flash_attn_interface, f"{generation}_AVAILABLE"):
        raise Unavailable(f"this vllm has no {generation} kernels")
    if not hasattr(module, "flash_attn_varlen_func"):
        raise Unavailable(f"{module.__name__} has no flash_attn_varlen_func")
    return module


def _load_first(device: torch.device) -> tuple[str, ModuleType]:
    reasons = []
    for build in _BUILDS:
        try:
            return build, _load(build, device)
        except Unavailable as error:
            reasons.append(str(error))
    raise Unavailable("; ".join(dict.fromkeys(reasons)))
