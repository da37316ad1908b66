"""FlashMLA's dense decode, from the package flash_mla or from the copy inside vllm."""

import inspect
import math
from types import ModuleType

import torch
from torch import Tensor

from checksame.backends.adapters.common import deliver, dense_output, import_peer, require_gpu, version_of
from checksame.backends.protocol import Contract, Unavailable
from checksame.problem import Batch, Case

_MODULES = ("flash_mla", "vllm.third_party.flashmla.flash_mla_interface")


class FlashMla:
    def __init__(self, device: torch.device) -> None:
        require_gpu(device, hopper=True)
        self._module = _load()
        package = self._module.__name__.partition(".")[0]
        self.contract, self.version = self.declare(), f"{package} {version_of(package)}"
        self._takes_out = "out" in inspect.signature(self._module.flash_mla_with_kvcache).parameters

    @staticmethod
    def declare() -> Contract:
        return Contract(
            page_sizes=(64,),
            declines=_unserved,
            paged=False,
            mla=True,
            no_keys=True,
            more_queries_than_keys=True,
            empty_lse=math.inf,
            same_bits=("rerun", "pages"),
        )

    def plan(self, batch: Batch) -> None:
        """Newer releases ignore these arguments, and fill the schedule during the first run."""
        self._schedule = self._module.get_mla_metadata(batch.kv_lens, batch.max_qo_len * batch.q_heads, 1)

    def run(self, batch: Batch, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
        by_request = (-1, batch.max_qo_len)
        packed = (len(batch.kv_lens), 1, -1, batch.v_dim)  # `out` has the kernel's shape: rows by KV head
        target = {"out": dense_output(batch, out).view(packed)} if self._takes_out else {}
        result, lse = self._module.flash_mla_with_kvcache(
            *(batch.q.unflatten(0, by_request), batch.k_cache, batch.block_table, batch.kv_lens, batch.v_dim),
            *self._schedule,
            softmax_scale=batch.sm_scale,
            causal=batch.causal,
            **target,
        )
        return deliver(result.reshape(batch.out_shape), out), lse.transpose(1, 2).flatten(0, 1)


def _unserved(case: Case) -> str | None:
    if len(set(case.qo_lens)) > 1:
        return "needs the same number of queries in every request"
    return "needs ckv and k_pe in one pool" if case.pools != 1 else None


def _load() -> ModuleType:
    reasons = []
    for name in _MODULES:
        try:
            return import_peer(name)
        except Unavailable as error:
            reasons.append(str(error))
    raise Unavailable("; ".join(reasons))
