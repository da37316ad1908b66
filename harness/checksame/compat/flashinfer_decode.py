"""Stands in for `checksame.backends.adapters.flashinfer_decode`."""

import torch

from checksame.backends.adapters.flashinfer.adapter import Flashinfer
from checksame.backends.protocol import Contract


class FlashinferDecode(Flashinfer):
    def __init__(self, device: torch.device, tensor_cores: bool = False) -> None:
        super().__init__(device, "decode-tc" if tensor_cores else "decode")

    @staticmethod
    def declare(tensor_cores: bool = False) -> Contract:  # type: ignore[override]
        return Flashinfer.declare("decode-tc" if tensor_cores else "decode")
