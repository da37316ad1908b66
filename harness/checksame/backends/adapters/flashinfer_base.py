"""What flashinfer's wrappers share: workspace, plan options, run, append and refusals."""

import copy
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from checksame.backends.adapters.common import deliver, dense_output, import_peer, require_gpu, step_rope_of
from checksame.backends.adapters.graphs import Graph, Padding, Replay, with_static_queries
from checksame.backends.protocol import Capacity, Contract, Unsupported
from checksame.basics.tensors import narrow_to
from checksame.problem import Batch, Case

_WORKSPACE_BYTES = 512 << 20  # split partials in fp32; the usual 128 MB is too little for many wide heads
_APPEND_DIMS = (64, 128, 256, 512)
# By name, as they are private and differ between releases. The first is raised under FLASHINFER_DISABLE_JIT.
_REFUSALS = {
    "MissingJITCacheError": "its module is not compiled, and FLASHINFER_DISABLE_JIT is set",
    "_BackendPlanUnsupportedError": None,
}


class FlashinferBase:
    """A subclass's `plan` sets `_planned` to the wrapper that is to run."""

    contract: Contract

    def __init__(self, device: torch.device, hopper: bool = False) -> None:
        require_gpu(device, hopper)
        self._flashinfer = import_peer("flashinfer")
        self.version = str(self._flashinfer.__version__)
        self._device = device
        self._wrappers: dict[str, Any] = {}
        self._planned: Any = None
        self._graph_options: dict[str, Any] = {}

    def plan(self, batch: Batch) -> None:
        raise NotImplementedError

    def _graph_buffers(self, batch: Batch, tables: dict[str, Tensor]) -> dict[str, Tensor]:
        """The static tables, under the names that the batch's wrapper takes them by."""
        raise NotImplementedError

    def _wrapper(self, key: str, wrapper_class: type, **options: Any) -> Any:
        """Kept, since each allocates pinned memory."""
        if key not in self._wrappers:
            self._wrappers[key] = wrapper_class(_workspace(self._device), **options, **self._graph_options)
        return self._wrappers[key]

    def run(self, batch: Batch, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
        scales = {"k_scale": float(batch.k_scale), "v_scale": float(batch.v_scale)}
        with refusals():
            result, lse = self._planned.run(
                batch.q, batch.kv_cache, out=dense_output(batch, out), return_lse=True, **scales
            )
        return deliver(result, out), lse

    def capture(self, batch: Batch, capacity: Capacity) -> Replay:
        """Its graphs fix the batch size, and MLA's grid depends on the rows: so both are padded."""
        padding = Padding(capacity, batch.page_size, decode=not self.contract.prefill)
        static = copy.copy(self)
        buffers = self._graph_buffers(batch, padding.buffers(self._device))
        static._wrappers, static._graph_options = {}, {"use_cuda_graph": True, **buffers}

        def plan(later: Batch) -> None:
            padded = padding.pad(later)
            try:
                static.plan(padded)
            except ValueError as error:
                if len(padded.kv_indices) > padding.pages:
                    raise Unsupported(str(error)) from error
                raise

        plan(batch)
        return Graph(with_static_queries(batch, padding.rows), plan, static.run)

    def step_rope(self, batch: Batch) -> None:
        rope = step_rope_of(batch)
        dim = rope.dim or batch.qk_dim
        if batch.qk_dim not in _APPEND_DIMS or dim % 16:
            raise Unsupported(f"rotates only a multiple of 16 channels, at head dims among {_APPEND_DIMS}")
        with refusals():
            self._flashinfer.rope.apply_rope_pos_ids_inplace(
                batch.q, batch.k_new, batch.positions, dim, rope.interleaved, rope.scale, rope.base
            )

    def merge_parts(self, batch: Batch, outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
        with refusals():
            out, lse = self._flashinfer.merge_states(*(x.transpose(0, 1).contiguous() for x in (outs, lses)))
        return out, lse

    def append(self, batch: Batch) -> None:
        places = (batch.batch_indices, batch.positions)
        table = (batch.kv_indices, batch.kv_indptr, batch.kv_last_page_len)
        if batch.case.kind == "mla":
            new = (batch.ckv_new, batch.k_pe_new)
            self._flashinfer.append_paged_mla_kv_cache(*new, *places, batch.ckv, batch.k_pe, *table)
            return
        if batch.qk_dim != batch.v_dim or batch.qk_dim not in _APPEND_DIMS:
            raise Unsupported(f"appends only equal K and V head dims among {_APPEND_DIMS}")
        k, v = batch.k_new, batch.v_new
        if batch.case.fp8_cache:  # its append copies bytes and leaves the cast to the caller
            k = narrow_to(k.float() / batch.k_scale, batch.kv_dtype)
            v = narrow_to(v.float() / batch.v_scale, batch.kv_dtype)
        self._flashinfer.append_paged_kv_cache(k, v, *places, batch.kv_cache, *table, batch.layout)


def plan_options(batch: Batch) -> dict[str, Any]:
    options = {
        "sm_scale": batch.sm_scale,
        "window_left": batch.window_left,
        "logits_soft_cap": float(batch.logits_soft_cap),
        "q_data_type": batch.dtype,
        "kv_data_type": batch.kv_dtype,
    }
    if batch.rope:
        options.update(
            pos_encoding_mode="ROPE_LLAMA", rope_theta=batch.rope.base, rope_scale=batch.rope.scale
        )
    return options


def other_rope(case: Case) -> str | None:
    if case.rope and (case.rope.interleaved or case.rope.dim not in (None, case.qk_dim)):
        return "fuses only RoPE that rotates the halves of the whole head"
    return None


@contextmanager
def refusals() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if (name := type(error).__name__) in _REFUSALS:
            raise Unsupported(_REFUSALS[name] or str(error)) from error
        if "cascade.cuh" in str(error) and "Unsupported head_dim" in str(error):
            raise Unsupported("splits these keys, and has no merge for this head dim") from error
        if "Increase the workspace buffer size" in str(error):  # a graph reserves room for the worst split
            raise Unsupported(
                f"needs more workspace than the adapter's {_WORKSPACE_BYTES >> 20} MiB"
            ) from error
        raise


@functools.cache
def _workspace(device: torch.device) -> Tensor:
    """Scratch for the length of one run, so all wrappers share it."""
    return torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)
