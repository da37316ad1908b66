"""Plans and runs one batch with flashinfer 0.5 or later. Stand-alone scripts contain this file."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from checksame.problem import Batch

WORKSPACE_BYTES = 512 << 20  # split-KV partials are fp32; the usual 128 MB is too little for many wide heads
# flashinfer has no argument for these masks. Servers write them out as its `custom_mask`.
WRITTEN_OUT = ("window_right", "chunked", "spans", "tree", "custom_mask")


class FlashinferCall:
    def __init__(self, device: torch.device, kernel: str) -> None:
        """Import flashinfer.

        `kernel` is "fa2" or "fa3" (the prefill and MLA wrappers), "decode" or "decode-tc".
        """
        import flashinfer

        self.flashinfer, self.device, self.kernel = flashinfer, device, kernel
        self.wrappers: dict[str, Any] = {}
        self.wrapper_options: dict[str, Any] = {}
        self.wrapper: Any = None  # the one that was planned last
        self.new_mla = hasattr(flashinfer.mla, "MLAPlanMetadata")  # from 0.7

    def plan(self, batch: Batch) -> None:
        if batch.case.kind == "mla":
            self._plan_mla(batch)
            return
        options = {
            "sm_scale": batch.sm_scale,
            "window_left": batch.window_left,
            "logits_soft_cap": float(batch.logits_soft_cap),
            "q_data_type": batch.dtype,
            "kv_data_type": batch.kv_dtype,
        }
        if rope := batch.rope:
            options.update(pos_encoding_mode="ROPE_LLAMA", rope_theta=rope.base, rope_scale=rope.scale)
        if batch.alibi_slopes is not None:
            options.update(pos_encoding_mode="ALIBI")  # it computes the standard slopes itself
        if batch.case.cache_format == "fp8_per_token_head":
            options.update(use_token_head_sf=True)
        qo_indptr, kv_indptr, last_page_len = _on_host(batch, "qo_indptr", "kv_indptr", "kv_last_page_len")
        table = (kv_indptr, batch.kv_indices, last_page_len)
        shape = (batch.q_heads, batch.kv_heads, batch.qk_dim, batch.page_size)
        if self.kernel.startswith("decode"):
            wrapper = self._choose(
                self.flashinfer.BatchDecodeWithPagedKVCacheWrapper,
                kv_layout=batch.layout,
                use_tensor_cores=self.kernel == "decode-tc",
                backend="fa2",  # "auto" may choose cuDNN, or fa3 for an fp8 cache
            )
            # This wrapper has one pinned buffer, which the previous plan may still be copying from.
            torch.cuda.current_stream(self.device).synchronize()
            wrapper.plan(*table, *shape, **options)
        else:
            wrapper_class = self.flashinfer.BatchPrefillWithPagedKVCacheWrapper
            wrapper = self._choose(wrapper_class, kv_layout=batch.layout, backend=self.kernel)
            options.update(head_dim_vo=batch.v_dim, causal=batch.causal)
            if needs_custom_mask(batch):
                options.update(custom_mask=_flat_mask(batch), causal=False, window_left=-1)
                # Older releases pack the mask on the device of these arrays.
                qo_indptr, table = batch.qo_indptr, (batch.kv_indptr, table[1], batch.kv_last_page_len)
            wrapper.plan(qo_indptr, *table, *shape, **options)

    def _plan_mla(self, batch: Batch) -> None:
        mla = self.flashinfer.mla
        qo_indptr, kv_indptr, kv_lens = _on_host(batch, "qo_indptr", "kv_indptr", "kv_lens")
        table = (qo_indptr, kv_indptr, batch.kv_indices, kv_lens)
        options = {
            "num_heads": batch.q_heads,
            "head_dim_ckv": batch.v_dim,
            "head_dim_kpe": batch.qk_dim - batch.v_dim,
            "page_size": batch.page_size,
            "causal": batch.causal,
            "sm_scale": batch.sm_scale,
            "q_data_type": batch.dtype,
            "kv_data_type": batch.kv_dtype,
        }
        if batch.case.fp8_cache:
            options.update(scale_mode="kv-per-tensor")
        wrapper = self._choose(mla.BatchMLAPagedAttentionWrapper, backend=self.kernel)
        if self.new_mla:
            options.update(query_layout="split", kv_cache_layout="split", lse_mode="base2")
            wrapper.plan(metadata=mla.MLAPlanMetadata.csr(*table), **options)
        else:
            wrapper.plan(*table, **options)

    def _choose(self, wrapper_class: type, **options: Any) -> Any:
        """Select the wrapper for `run`. Wrappers are reused, because each allocates pinned memory."""
        if (key := f"{wrapper_class.__name__}{options}") not in self.wrappers:
            self.wrappers[key] = wrapper_class(_workspace(self.device), **options, **self.wrapper_options)
        self.wrapper = self.wrappers[key]
        return self.wrapper

    def run(self, batch: Batch, out: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the output, and the LSE in base 2. `out` must be contiguous."""
        if batch.case.kind != "mla":
            scales: dict[str, Any] = {"k_scale": float(batch.k_scale), "v_scale": float(batch.v_scale)}
            if batch.case.cache_format:
                scales.update(kv_cache_sf=(batch.k_scales, batch.v_scales))
            result, lse = self.wrapper.run(batch.q, batch.kv_cache, out=out, return_lse=True, **scales)
            # Its ALiBi bias is slope * (key - row). That shifts the LSE of each row, but not the output.
            return result, lse if batch.alibi_slopes is None else None
        query, cache = (batch.q_nope, batch.q_pe), (batch.ckv, batch.k_pe)
        if self.new_mla:
            scales = (
                dict.fromkeys(("ckv_scale", "kpe_scale"), float(batch.k_scale))
                if batch.case.fp8_cache
                else {}
            )
            return self.wrapper.run(query=query, kv_cache=cache, out=out, return_lse=True, **scales)
        return self.wrapper.run(*query, *cache, out=out, return_lse=True)


def needs_custom_mask(batch: Batch) -> bool:
    return any(name in batch.case.features for name in WRITTEN_OUT)


def _flat_mask(batch: Batch) -> Tensor:
    """Return each request's booleans [queries, keys], end to end. A graph's padding requests see all keys."""
    flat = torch.cat([batch.mask(i).flatten() for i in range(len(batch.case.requests))])
    qo_indptr, kv_lens = _on_host(batch, "qo_indptr", "kv_lens")
    size = int((qo_indptr.diff().long() * kv_lens).sum())
    return torch.cat([flat, flat.new_ones(size - len(flat))])


def _on_host(batch: Batch, *names: str) -> list[Tensor]:
    """Return parts of the page table on the CPU, as a server holds them, so that planning does not sync."""
    return [torch.tensor(getattr(batch.host, name), dtype=torch.int32) for name in names]


@functools.cache
def _workspace(device: torch.device) -> Tensor:
    """Return the scratch memory. It is only live during one run, so all wrappers share it."""
    return torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=device)
