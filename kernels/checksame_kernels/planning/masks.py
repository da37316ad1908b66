"""General masks and ALiBi: checks the arguments of `plan`, and turns them into the plan's mask section."""

from ctypes import addressof
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from checksame_kernels.families.settings import Settings
from checksame_kernels.planning import planner
from checksame_kernels.planning.structs import MASK_SECTION_WORDS, QUERY_MASK_WORDS, MaskJob
from checksame_kernels.planning.validation import HostTable, address_of
from checksame_kernels.runtime.arguments import check_count, check_tensor

_MAX_SECTION_WORDS = 2**30  # the plan's offsets are 32-bit


class Masks(NamedTuple):
    """The arguments of `PagedAttention.plan` that need the kernel's general-mask build."""

    window_right: int = -1
    chunk_size: int = 0
    spans: Tensor | None = None
    clamp_spans: bool = False
    tree_parents: Tensor | None = None
    custom_mask: Tensor | None = None
    alibi_slopes: Tensor | None = None

    def in_use(self, causal: bool) -> bool:
        """Whether any is given. A right window hides nothing from causal attention."""
        check_count("window_right", self.window_right, least=-1)
        check_count("chunk_size", self.chunk_size, least=0)
        if (self.window_right >= 0 and not causal) or self.chunk_size:
            return True
        return not (self.spans is self.tree_parents is self.custom_mask is self.alibi_slopes is None)

    def section(self, table: HostTable, settings: Settings, device: torch.device) -> NDArray[np.int32]:
        """Returns the mask section of csrc/common/plan.h, or raises ValueError for the first bad mask."""
        requests, queries = len(table.kv_lens), np.diff(table.qo_indptr).astype(np.int64)
        words = section_words(table.tokens, settings.q_heads)
        spans = parents = custom_mask = slopes = None
        if self.spans is not None:
            axes = {"requests": requests, "spans": None, "ends": 2}
            spans = _on_host("spans", self.spans, axes, torch.int32, device)
            _check_spans(spans, table.kv_lens)
        if self.tree_parents is not None:
            axes = {"tokens": table.tokens}
            parents = _on_host("tree_parents", self.tree_parents, axes, torch.int32, device)
            _check_parents(parents, table.qo_indptr)
        if self.custom_mask is not None:
            words += int(queries @ (-(-table.kv_lens // 32)))
            if words > _MAX_SECTION_WORDS:
                raise ValueError(f"custom_mask takes {4 * words} bytes as bits; the limit is 4 GiB")
            axes = {"queries x keys of all requests": int(queries @ table.kv_lens)}
            custom_mask = _on_host("custom_mask", self.custom_mask, axes, torch.bool, device)
        if self.alibi_slopes is not None:
            axes = {"q_heads": settings.q_heads}
            slopes = _on_host("alibi_slopes", self.alibi_slopes, axes, torch.float32, device)
            for head in np.flatnonzero(~np.isfinite(slopes))[:1]:
                raise ValueError(f"alibi_slopes[{head}] is {slopes[head]}; expected a finite number")

        arrays = (table.qo_indptr, table.kv_lens, spans, parents, custom_mask, slopes)
        job = MaskJob(
            *(0 if array is None else array.ctypes.data for array in arrays),
            *(requests, settings.q_heads, settings.causal, settings.window_left),
            *(self.window_right, self.chunk_size),
            *(0 if spans is None else spans.shape[1], bool(self.clamp_spans)),
        )
        section = np.zeros(words, np.int32)
        planner.library().write_masks(addressof(job), address_of(section))
        return section


def section_words(tokens: int, q_heads: int) -> int:
    """The size of a mask section without a custom mask."""
    return MASK_SECTION_WORDS + QUERY_MASK_WORDS * tokens + q_heads


def _on_host(
    name: str, tensor: Tensor, axes: dict[str, int | None], dtype: torch.dtype, device: torch.device
) -> NDArray[Any]:
    check_tensor(name, tensor, axes, [dtype])
    if not tensor.is_cpu and tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}; expected the host or the wrapper's device, {device}")
    return tensor.detach().cpu().contiguous().numpy()


def _check_spans(spans: NDArray[np.int32], kv_lens: NDArray[np.int32]) -> None:
    first, last = spans[..., 0], spans[..., 1]
    for request, span in np.argwhere((first < last) & ((first < 0) | (last >= kv_lens[:, None])))[:1]:
        raise ValueError(
            f"request {request}: spans[{request}, {span}] = {spans[request, span].tolist()} lies outside "
            f"its {kv_lens[request]} keys (both ends are included)"
        )


def _check_parents(parents: NDArray[np.int32], qo_indptr: NDArray[np.int32]) -> None:
    query = np.arange(len(parents)) - np.repeat(qo_indptr[:-1], np.diff(qo_indptr))
    for token in np.flatnonzero((parents < -1) | (parents >= query))[:1]:
        request = np.searchsorted(qo_indptr, token, side="right") - 1
        raise ValueError(
            f"request {request}: tree_parents[{token}] = {parents[token]} is no earlier query than its "
            f"child, query {query[token]} of that request; a root has -1"
        )
