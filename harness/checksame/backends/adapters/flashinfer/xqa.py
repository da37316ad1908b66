"""flashinfer's XQA as a backend: decode, and speculative decode with a chain or a tree of draft tokens."""

from typing import Any

import torch
from packaging.version import Version
from torch import Tensor

from checksame.backends.adapters.common import deliver, dense_output, import_peer, require_gpu
from checksame.backends.adapters.flashinfer.adapter import refusals
from checksame.backends.adapters.flashinfer.xqa_call import XqaCall
from checksame.backends.protocol import Contract, Unavailable
from checksame.problem import Batch, Case

_MOST_QUERIES = 32  # of a request: one word of the draft mask


class Xqa:
    def __init__(self, device: torch.device) -> None:
        require_gpu(device, hopper=True)
        self.contract, self.version = self.declare(), str(import_peer("flashinfer").__version__)
        if Version(self.version).release < (0, 7):
            raise Unavailable(f"checksame calls the XQA of flashinfer 0.7 and later, not {self.version}")
        self._call = XqaCall(device)

    @staticmethod
    def declare() -> Contract:
        return Contract(
            head_dims=(64, 128, 256, 512),
            page_sizes=(16, 32, 64, 128),
            groups=range(1, 17),
            declines=_unserved,
            equal_queries=True,
            window=True,
            tree=True,
            sinks=True,
            fp8_cache=True,
            hnd=True,
            precision="fp8",  # on an fp8 cache it rounds q and the weights to e4m3
            same_bits=("rerun", "pages"),
        )

    @staticmethod
    def standalone(version: str) -> tuple[type, dict[str, Any]]:
        return XqaCall, {}

    def run(self, batch: Batch, out: Tensor | None = None) -> Tensor:
        with refusals():
            return deliver(self._call.run(batch, dense_output(batch, out)), out)


def _unserved(case: Case) -> str | None:
    most = 1 if case.qk_dim > 256 else _MOST_QUERIES
    if case.qo_lens[0] > most:
        return f"takes at most {most} queries in a request"
    if case.features >= {"tree", "window"}:
        return "applies a window only to a chain of draft tokens"
    if case.page_padding % case.qk_dim:
        return "counts the page stride in whole heads"
    return None
