"""vLLM's Triton kernels as backends, with its cache writer and its merge."""

import copy
import inspect
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from checksame.backends.adapters.common import caches_by_slot, import_peer
from checksame.backends.adapters.graphs import Graph, Padding, Replay, over_static_tables
from checksame.backends.adapters.triton_engines import (
    MLA_DIMS,
    TritonEngine,
    asymmetric_window,
    joined_mla_pool,
    split_decode_tiles,
)
from checksame.backends.adapters.vllm.chunked import ChunkedCall
from checksame.backends.adapters.vllm.decode import DecodeCall
from checksame.backends.adapters.vllm.unified import UnifiedCall, scalar, scales_by_slot
from checksame.backends.protocol import Capacity, Contract, Unavailable, Unsupported
from checksame.problem import Batch, Case

_OPS = "vllm.v1.attention.ops"
_DIMS = (*range(32, 257, 16), 512)
_PER_TOKEN = ("fp8_per_token_head", "int8_per_token_head")


class _Vllm(TritonEngine):
    def __init__(self, device: torch.device, **options: Any) -> None:
        super().__init__(device, **options)
        if not import_peer("vllm.triton_utils").HAS_TRITON:
            raise Unavailable("vllm has turned Triton off; without a GPU, set CUDA_VISIBLE_DEVICES=''")

    def plan(self, batch: Batch) -> None:
        """Widen the block table to a multiple of 16, as the server's is: Triton compiles anew for others.

        That also leaves room for the kernels' reads of a whole tile's entries past a request's last page.
        """
        spare = -(batch.block_table.shape[1] + 2) % 16 + 2
        self._tables = {"block_table": pad(batch.block_table, (0, spare), value=batch.host.pool_pages - 1)}

    def run(self, batch: Batch, out: Tensor) -> Any:
        planned = copy.copy(batch)
        vars(planned).update(self._tables)
        return self._call.run(planned, out)

    def append(self, batch: Batch) -> None:
        if batch.device.type == "cpu":
            raise Unsupported("its cache writer needs a GPU")
        if batch.qk_dim != batch.v_dim:
            raise Unsupported("appends only equal K and V head dims")
        page = batch.block_table[batch.batch_indices, batch.positions // batch.page_size].long()
        slots = page * batch.page_size + batch.positions % batch.page_size
        writers = import_peer(f"{_OPS}.triton_reshape_and_cache_flash")
        tensors = (batch.k_new, batch.v_new, *caches_by_slot(batch))
        if batch.case.cache_format:
            write = writers.triton_reshape_and_cache_flash_per_token_head_quant
            mode = {"kv_quant_mode": writers.KVQuantMode[batch.case.cache_format.upper()]}
            takes_mode = "kv_quant_mode" in inspect.signature(write).parameters  # older releases do not
            write(*tensors, *scales_by_slot(batch), slots, **(mode if takes_mode else {}))
            return
        writers.triton_reshape_and_cache_flash(
            *tensors,
            slot_mapping=slots,
            kv_cache_dtype="fp8" if batch.case.fp8_cache else "auto",
            k_scale=scalar(batch.k_scale, batch.device),
            v_scale=scalar(batch.v_scale, batch.device),
        )

    def capture(self, batch: Batch, capacity: Capacity) -> Replay:
        if batch.device.type == "cpu":
            raise Unsupported("a graph of Triton kernels needs a GPU")
        if batch.spans is not None or batch.tree_parents is not None:
            raise Unsupported("spans and trees are not captured in graphs")
        padding = Padding(capacity, batch.page_size, decode=not self.contract.prefill)
        return Graph(*over_static_tables(batch, padding), self._call.run)


class Unified(_Vllm):
    call = UnifiedCall
    keywords: ClassVar = {
        "chunked": "chunk_lookback",
        "spans": "mm_prefix_range",
        "tree": "qq_bias",
        **dict.fromkeys(_PER_TOKEN, "k_scale_cache"),
    }

    @staticmethod
    def declare(split: bool) -> Contract:
        return Contract(
            head_dims=(*range(32, 257, 8), 512),
            page_multiple=16,
            declines=_unserved_by_unified,
            no_queries=True,
            window=True,
            padded_q=True,
            window_right=True,
            chunked=True,
            spans=True,
            tree=True,
            soft_cap=True,
            sinks=True,
            alibi=True,
            fp8_cache=True,
            fp8_query=True,
            cache_formats=_PER_TOKEN,
            precision=_precision,
            fp8_out=True,
            hnd=True,
            freed_pages=True,
            same_bits=("rerun", "pages", "twins") if split else ("rerun", "pages", "twins", "batch"),
        )

    @staticmethod
    def tiles(case: Case, queries: int, keys: int) -> int:
        return case.kv_heads * (queries // max(1, 16 // case.group) + 1) * (keys // 32 + 1)

    def plan(self, batch: Batch) -> None:
        """Plan the batch, and pad its tables so that Triton compiles fewer variants.

        The spans are padded, and a batch of 1 request or of a multiple of 16 gets an extra, empty request.
        """
        super().plan(batch)
        requests = len(batch.kv_lens)
        extra = int(requests == 1 or requests % 16 == 0)
        if batch.spans is not None:
            spans = batch.spans.shape[1]
            width = max(16, 4 ** -(-(spans - 1).bit_length() // 2))  # a power of 4
            self._tables["spans"] = pad(batch.spans, (0, 0, 0, width - spans, 0, extra))
        if extra:
            self._tables |= {
                "block_table": pad(self._tables["block_table"], (0, 0, 0, 1)),
                "kv_lens": pad(batch.kv_lens, (0, 1)),
                "qo_indptr": pad(batch.qo_indptr, (0, 1), value=batch.case.total_queries),
            }


def _precision(case: Case) -> str:
    """Return the precision class.

    With a 16-bit q, the kernels round each code * scale of an fp8 cache to 16 bits.
    """
    return "fp8" if case.fp8_query else "low" if case.fp8_cache else "fp32"


def _unserved_by_unified(case: Case) -> str | None:
    if case.fp8_query and not case.fp8_cache:
        return "takes an fp8 q only with an fp8 cache that has one scale"
    if case.chunk_size and (case.window_left >= 0 or case.spans):
        return "takes the chunk's size as its window, so has no other window and no spans beside it"
    if case.alibi and max(case.qo_lens) > 1 and (case.sinks or case.spans or not case.causal):
        return "its ALiBi is slope * key, which suits only a causal softmax without sinks"
    return asymmetric_window(case)


class Decode(_Vllm):
    call = DecodeCall
    keywords: ClassVar = {"window": "sliding_window"}
    tiles = staticmethod(split_decode_tiles)

    @staticmethod
    def declare() -> Contract:
        return Contract(
            head_dims=(*_DIMS, (192, 128)),
            declines=joined_mla_pool,
            mla=True,
            mla_dims=MLA_DIMS,
            mla_options=("fp8_cache", "window", "soft_cap"),
            precision=_precision_of_decode,
            prefill=False,
            window=True,
            soft_cap=True,
            fp8_cache=True,
            hnd=True,
            freed_pages=True,
            same_bits=("rerun", "pages", "twins", "batch"),
        )

    def merge_parts(self, batch: Batch, outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
        merge = import_peer(f"{_OPS}.triton_merge_attn_states").merge_attn_states
        by_head = lses.transpose(1, 2).contiguous()  # [parts, heads, queries]
        out, lse = outs[0], by_head[0]
        for part in zip(outs[1:], by_head[1:], strict=True):
            earlier, out, lse = (out, lse), torch.empty_like(out), torch.empty_like(lse)
            merge(out, *earlier, *part, output_lse=lse)
        return out, lse.T


def _precision_of_decode(case: Case) -> str:
    """Return the precision class. Without a group, the kernel sums each score in 16 bits."""
    return "low-sums" if case.group == 1 else _precision(case)


class Chunked(_Vllm):
    call = ChunkedCall
    keywords: ClassVar = {"non_causal": "causal"}

    @staticmethod
    def declare() -> Contract:
        return Contract(
            head_dims=(32, 64, 80, 96, 128, 160, 192, 224, 256),
            page_multiple=16,
            declines=_unserved_by_chunked,
            padded_q=True,
            no_queries=True,
            window=True,
            sinks=True,
            alibi=True,
            fp8_cache=True,
            precision=_precision,
            fp8_out=True,
            hnd=True,
            same_bits=("rerun", "pages", "twins", "batch"),
        )

    @staticmethod
    def tiles(case: Case, queries: int, keys: int) -> int:
        if queries == 1:
            return case.kv_heads * (keys // 16 + 1)
        return case.q_heads * (max(case.qo_lens) // 128 + 1) * (keys // 32 + 2)

    @staticmethod
    def captures() -> bool:
        return False

    def capture(self, batch: Batch, capacity: Capacity) -> Replay:
        raise Unsupported("is not captured in graphs, since the adapter gathers the new tokens")


def _unserved_by_chunked(case: Case) -> str | None:
    if case.alibi and max(case.qo_lens) > 1 and (case.sinks or case.fp8_out or not case.causal):
        return "its prefill with ALiBi is causal, and has no sinks and no fp8 output"
    return None
