"""flashinfer as a backend: attention, CUDA graphs, RoPE, append and merge."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from checksame.backends.adapters.common import deliver, dense_output, import_peer, require_gpu, step_rope_of
from checksame.backends.adapters.flashinfer.call import WORKSPACE_BYTES, FlashinferCall, needs_custom_mask
from checksame.backends.adapters.flashinfer.contracts import contract_of
from checksame.backends.adapters.graphs import Graph, Padding, Replay, with_static_queries
from checksame.backends.protocol import Capacity, Contract, Unsupported
from checksame.basics.tensors import narrow_to
from checksame.problem import Batch

_APPEND_DIMS = (64, 128, 256, 512)
# Exceptions by name, because they are private and differ between releases. None keeps their own message.
_REFUSALS = {
    "MissingJITCacheError": "its module is not compiled, and FLASHINFER_DISABLE_JIT is set",
    "_BackendPlanUnsupportedError": None,
}


@contextmanager
def refusals() -> Iterator[None]:
    """Turn the errors by which flashinfer declines a call into Unsupported."""
    try:
        yield
    except Exception as error:
        if (name := type(error).__name__) in _REFUSALS:
            raise Unsupported(_REFUSALS[name] or str(error)) from error
        if "cascade.cuh" in str(error) and "Unsupported head_dim" in str(error):
            raise Unsupported("splits these keys, and has no merge for this head dim") from error
        if "Increase the workspace buffer size" in str(error):  # a graph reserves room for the worst split
            raise Unsupported(
                f"needs more workspace than the adapter's {WORKSPACE_BYTES >> 20} MiB"
            ) from error
        raise


class Flashinfer:
    contract: Contract

    def __init__(self, device: torch.device, kernel: str = "fa2") -> None:
        require_gpu(device, hopper=kernel == "fa3")
        self.version = str(import_peer("flashinfer").__version__)
        self.contract = contract_of(kernel, self.version)
        self._call = FlashinferCall(device, kernel)

    @staticmethod
    def declare(kernel: str = "fa2") -> Contract:
        return contract_of(kernel)

    @staticmethod
    def standalone(version: str, kernel: str = "fa2") -> tuple[type, dict[str, Any]]:
        return FlashinferCall, {"kernel": kernel}

    def plan(self, batch: Batch) -> None:
        with refusals():
            self._call.plan(batch)

    def run(self, batch: Batch, out: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        with refusals():
            result, lse = self._call.run(batch, dense_output(batch, out))
        return deliver(result, out), lse

    def capture(self, batch: Batch, capacity: Capacity) -> Replay:
        """Capture a graph over a padded batch: flashinfer fixes the number of requests, and MLA's rows."""
        padding = Padding(capacity, batch.page_size, decode=not self.contract.prefill)
        static = copy.copy(self)
        static._call = FlashinferCall(batch.device, self._call.kernel)
        buffers = self._graph_buffers(batch, padding.buffers(batch.device))
        if needs_custom_mask(batch):  # one bit for each query and key; each request starts on a byte
            size = padding.rows * padding.pages * batch.page_size // 8 + padding.requests + 1
            buffers["custom_mask_buf"] = torch.zeros(size, dtype=torch.uint8, device=batch.device)
            buffers["mask_indptr_buf"] = torch.zeros_like(buffers["qo_indptr_buf"])
        static._call.wrapper_options = {"use_cuda_graph": True, **buffers}

        def plan(later: Batch) -> None:
            padded = padding.pad(later)
            try:
                static.plan(padded)
            except (ValueError, RuntimeError) as error:  # the latter from MLA before 0.7
                if len(padded.kv_indices) > padding.pages:
                    raise Unsupported(str(error)) from error
                raise

        plan(batch)
        return Graph(with_static_queries(batch, padding.rows), plan, static.run)

    def _graph_buffers(self, batch: Batch, tables: dict[str, Tensor]) -> dict[str, Tensor]:
        """Name the static page tables as the wrapper's constructor does."""
        if batch.case.kind == "mla":
            same = {name: tables[name] for name in ("qo_indptr", "kv_indptr", "kv_indices")}
            return {**same, "kv_len_arr": tables["kv_lens"]}
        paged = ("kv_indptr", "kv_indices", "kv_last_page_len")
        if not self.contract.prefill:
            return {f"paged_{name}_buffer": tables[name] for name in paged}
        return {"qo_indptr_buf": tables["qo_indptr"], **{f"paged_{name}_buf": tables[name] for name in paged}}

    def step_rope(self, batch: Batch) -> None:
        rope = step_rope_of(batch)
        dim = rope.dim or batch.qk_dim
        if batch.qk_dim not in _APPEND_DIMS or dim % 16:
            raise Unsupported(f"rotates only a multiple of 16 channels, at head dims among {_APPEND_DIMS}")
        with refusals():
            self._call.flashinfer.rope.apply_rope_pos_ids_inplace(
                batch.q, batch.k_new, batch.positions, dim, rope.interleaved, rope.scale, rope.base
            )

    def merge_parts(self, batch: Batch, outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
        with refusals():
            out, lse = self._call.flashinfer.merge_states(
                *(x.transpose(0, 1).contiguous() for x in (outs, lses))
            )
        return out, lse

    @refusals()
    def append(self, batch: Batch) -> None:
        places = (batch.batch_indices, batch.positions)
        table = (batch.kv_indices, batch.kv_indptr, batch.kv_last_page_len)
        page = self._call.flashinfer.page
        if batch.case.kind == "mla":
            if (batch.qk_dim, batch.v_dim) != (576, 512):
                raise Unsupported("appends only MLA rows of 576")
            rows = _as_stored(batch, batch.k_new[:, 0], batch.k_scale)
            ckv, k_pe = (x.contiguous() for x in rows.split(batch.v_dim, -1))
            page.append_paged_mla_kv_cache(ckv, k_pe, *places, batch.ckv, batch.k_pe, *table)
        elif batch.qk_dim != batch.v_dim or batch.qk_dim not in _APPEND_DIMS:
            raise Unsupported(f"appends only equal K and V head dims among {_APPEND_DIMS}")
        elif batch.case.cache_format == "fp8_per_token_head":
            raise Unsupported("appends per-token scales only to a cache that holds them beside the codes")
        elif batch.case.cache_format == "nvfp4":
            cache = (batch.kv_cache, (batch.k_scales, batch.v_scales))
            scales = (float(batch.k_scale), float(batch.v_scale))
            page.nvfp4_quantize_append_paged_kv_cache(
                batch.k_new, batch.v_new, *places, *cache, *table, *scales, batch.layout
            )
        else:
            k = _as_stored(batch, batch.k_new, batch.k_scale)
            v = _as_stored(batch, batch.v_new, batch.v_scale)
            page.append_paged_kv_cache(k, v, *places, batch.kv_cache, *table, batch.layout)


def _as_stored(batch: Batch, new: Tensor, scale: float) -> Tensor:
    """Cast new rows to the cache's dtype. flashinfer's plain appends only copy bytes."""
    return narrow_to(new.float() / scale, batch.kv_dtype) if batch.case.fp8_cache else new
