"""Runs one batch with FlashMLA's sparse decode or sparse prefill. Stand-alone scripts contain this file."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor
from torch.nn.functional import pad

if TYPE_CHECKING:
    from checksame.problem import Batch


class SparseDecodeCall:
    def __init__(self, module: str) -> None:
        self.module = import_module(module)

    def plan(self, batch: Batch) -> None:
        self.schedule = self.module.get_mla_metadata()[0]  # the first run fills it

    def run(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the output, and the LSE in base e, which leaves the sinks out."""
        q, sinks = _padded_heads(batch, (64, 128))
        slots, lens = cast(Tensor, batch.topk_slots), _given(batch.topk_lens, batch.case.topk_lens)
        if lens is not None and batch.qk_dim == 576:  # on Hopper, the 656-byte format takes no lengths
            stale = torch.arange(slots.shape[1], device=q.device) >= lens[:, None]
            slots, lens = slots.masked_fill(stale, -1), None
        extra_lens = _given(batch.extra_topk_lens, batch.case.extra_lens)
        # The kernel takes one length, and equally many queries, for each batch row. Where the requests
        # do not fit that, each query token becomes a row, as in vLLM.
        by_request = len(set(batch.case.qo_lens)) == 1 and lens is None and extra_lens is None
        rows = (-1, batch.max_qo_len if by_request else 1)
        options: dict[str, Any] = {}
        if batch.extra_topk_slots is not None:
            options["extra_k_cache"], options["extra_topk_length"] = batch.extra_cache, extra_lens
            options["extra_indices_in_kvcache"] = _padded_lists(batch.extra_topk_slots, 64).unflatten(0, rows)
        out, lse = self.module.flash_mla_with_kvcache(
            *(q.unflatten(0, rows), batch.k_cache, None, None, batch.v_dim, self.schedule),
            softmax_scale=batch.sm_scale,
            is_fp8_kvcache=True,
            indices=_padded_lists(slots, 64).unflatten(0, rows),
            attn_sink=sinks,
            topk_length=lens,
            **options,
        )
        return out.flatten(0, 1)[:, : batch.q_heads], lse.transpose(1, 2).flatten(0, 1)[:, : batch.q_heads]


class SparsePrefillCall:
    def __init__(self, module: str, head_counts: tuple[int, ...]) -> None:
        self.module, self.head_counts = import_module(module), head_counts

    def run(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the output, and the LSE in base e, which leaves the sinks out."""
        q, sinks = _padded_heads(batch, self.head_counts)
        # The kernel indexes rows of one matrix. Other layers and padding between the pages count as rows too.
        cache, slots = batch.k_cache, cast(Tensor, batch.topk_slots)
        pages, page_size, _, dim = cache.shape
        stride = cache.stride(0) // dim
        matrix = cache.as_strided(((pages - 1) * stride + page_size, 1, dim), (dim, dim, 1))
        if stride != page_size:
            slots = torch.where(slots >= 0, slots // page_size * stride + slots % page_size, -1)
        out, _, lse = self.module.flash_mla_sparse_fwd(
            *(q, matrix, _padded_lists(slots, 128)[:, None], batch.sm_scale, batch.v_dim),
            attn_sink=sinks,
            topk_length=_given(batch.topk_lens, batch.case.topk_lens),
        )
        return out[:, : batch.q_heads], lse[:, : batch.q_heads]


def _given(lens: Tensor, case_key: Any) -> Tensor | None:
    """Return the top-k lengths if the case has them. Otherwise the lists end in -1, and need none."""
    return lens if case_key else None


def _padded_heads(batch: Batch, counts: tuple[int, ...]) -> tuple[Tensor, Tensor | None]:
    """Return q and the sinks, with heads of zeros added up to one of the kernel's counts, as servers do."""
    spare = min(count for count in counts if count >= batch.q_heads) - batch.q_heads
    if not spare:
        return batch.q, batch.sinks
    return pad(batch.q, (0, 0, 0, spare)), None if batch.sinks is None else pad(batch.sinks, (0, spare))


def _padded_lists(lists: Tensor, multiple: int) -> Tensor:
    """Pad top-k indices [tokens, top_k] with -1 to a multiple of the kernel's tile."""
    spare = -lists.shape[1] % multiple  # pad copies even with nothing to add, which a benchmark would time
    return pad(lists, (0, spare), value=-1) if spare else lists.contiguous()
