"""Our Triton split-KV decode: an independent implementation, which shares no code with the CUDA kernels."""

from dataclasses import replace

import torch
from torch import Tensor

from checksame.backends.adapters.common import caches_by_slot, import_peer, require_gpu
from checksame.backends.adapters.graphs import Graph, Padding, Replay, over_static_tables
from checksame.backends.protocol import Capacity, Contract, Unsupported
from checksame.problem import Batch, Case

_MOST_INTERPRETED_TILES = 300  # of 64 keys, a few seconds' work


class TritonDecode:
    def __init__(self, device: torch.device) -> None:
        self.contract = self.declare()
        if device.type == "cpu":
            self.contract = replace(self.contract, emulated=True, declines=_too_slow_to_interpret)
        else:
            require_gpu(device)
            has_fp8 = torch.cuda.get_device_capability(device) >= (8, 9)
            self.contract = replace(self.contract, fp8_cache=has_fp8)
        self.version = str(import_peer("triton").__version__)
        self._kernels = import_peer("checksame_kernels.triton_decode")

    @staticmethod
    def declare() -> Contract:
        return Contract(
            head_dims=(*range(16, 257, 8), (192, 128)),
            mla=True,
            prefill=False,
            no_keys=True,
            window=True,
            soft_cap=True,
            sinks=True,
            fp8_cache=True,
            hnd=True,
            freed_pages=True,
            same_bits=("rerun", "pages", "twins", "batch"),
        )

    def capture(self, batch: Batch, capacity: Capacity) -> Replay:
        if batch.device.type == "cpu":
            raise Unsupported("a graph of Triton kernels needs a GPU")
        return Graph(*over_static_tables(batch, Padding(capacity, batch.page_size, decode=True)), self.run)

    def run(self, batch: Batch, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
        table = (batch.kv_indptr, batch.kv_indices, batch.kv_last_page_len)
        if batch.case.kind == "mla":
            tensors = (batch.q_nope, batch.q_pe, batch.ckv, batch.k_pe)
            return self._kernels.decode_mla(*tensors, *table, sm_scale=batch.sm_scale, out=out)
        return self._kernels.decode(
            *(batch.q, *caches_by_slot(batch), *table),
            sm_scale=batch.sm_scale,
            window_left=batch.window_left,
            logits_soft_cap=batch.logits_soft_cap,
            sinks=batch.sinks,
            k_scale=batch.k_scale,
            v_scale=batch.v_scale,
            out=out,
        )


def _too_slow_to_interpret(case: Case) -> str | None:
    tiles = case.kv_heads * sum(max(4, keys // 64) for keys in case.kv_lens)
    return "too large for Triton's interpreter" if tiles > _MOST_INTERPRETED_TILES else None
