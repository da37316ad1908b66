"""FlashMLA's dense decode as a backend, from the package flash_mla or from the copy inside vllm."""

import math
from typing import Any

import torch
from torch import Tensor

from checksame.backends.adapters.common import deliver, dense_output, import_peer, require_gpu, version_of
from checksame.backends.adapters.flashmla.call import MODULES, FlashMlaCall
from checksame.backends.protocol import Contract, Unavailable
from checksame.problem import Batch, Case


class FlashMla:
    def __init__(self, device: torch.device) -> None:
        require_gpu(device, hopper=True)
        package = _first_installed()
        self.contract, self.version = self.declare(), f"{package} {version_of(package)}"
        self._call = FlashMlaCall(package)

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

    @staticmethod
    def standalone(version: str) -> tuple[type, dict[str, Any]]:
        return FlashMlaCall, {"package": version.partition(" ")[0] or "vllm"}

    def plan(self, batch: Batch) -> None:
        self._call.plan(batch)

    def run(self, batch: Batch, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
        result, lse = self._call.run(batch, dense_output(batch, out))
        return deliver(result, out), lse


def _unserved(case: Case) -> str | None:
    if len(set(case.qo_lens)) > 1:
        return "needs the same number of queries in every request"
    return "needs ckv and k_pe in one pool" if case.pools != 1 else None


def _first_installed() -> str:
    reasons = []
    for package, module in MODULES.items():
        try:
            import_peer(module)
        except Unavailable as error:
            reasons.append(str(error))
        else:
            return package
    raise Unavailable("; ".join(reasons))
