"""flashinfer's decode wrapper: its own kernel on CUDA cores, or the fa2 template on tensor cores."""

import torch
from torch import Tensor

from checksame.backends.adapters.common import on_host
from checksame.backends.adapters.flashinfer_base import FlashinferBase, other_rope, plan_options, refusals
from checksame.backends.protocol import Contract
from checksame.problem import Batch


class FlashinferDecode(FlashinferBase):
    def __init__(self, device: torch.device, tensor_cores: bool = False) -> None:
        super().__init__(device)
        self.contract, self._tensor_cores = self.declare(tensor_cores), tensor_cores

    @staticmethod
    def declare(tensor_cores: bool = False) -> Contract:
        return Contract(
            head_dims=(64, 128, 192, 256) if tensor_cores else (64, 128, 256),
            groups=None if tensor_cores else (1, 2, 3, 4, 6, 8, 16),
            declines=other_rope,
            prefill=False,
            no_keys=True,
            window=True,
            soft_cap=True,
            rope=True,
            fp8_cache=True,
            hnd=True,
            lse_base="2",
            same_bits=("rerun", "pages"),
        )

    def _graph_buffers(self, batch: Batch, tables: dict[str, Tensor]) -> dict[str, Tensor]:
        return {
            f"paged_{name}_buffer": tables[name] for name in ("kv_indptr", "kv_indices", "kv_last_page_len")
        }

    def plan(self, batch: Batch) -> None:
        self._planned = self._wrapper(
            batch.layout,
            self._flashinfer.BatchDecodeWithPagedKVCacheWrapper,
            kv_layout=batch.layout,
            use_tensor_cores=self._tensor_cores,
            backend="fa2",  # "auto" may choose cuDNN, or fa3 for an fp8 cache
        )
        kv_indptr, last_page_len = on_host(batch.host.kv_indptr, batch.host.kv_last_page_len)
        # This wrapper has one pinned buffer, which the previous plan may still be copying from.
        torch.cuda.current_stream(self._device).synchronize()
        with refusals():
            self._planned.plan(
                *(kv_indptr, batch.kv_indices, last_page_len),
                *(batch.q_heads, batch.kv_heads, batch.qk_dim, batch.page_size),
                **plan_options(batch),
            )
