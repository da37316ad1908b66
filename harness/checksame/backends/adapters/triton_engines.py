"""What the adapters of vLLM's and SGLang's Triton kernels share."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from checksame.backends.adapters.common import import_peer, require_gpu, version_of
from checksame.backends.protocol import Contract, Unavailable
from checksame.problem import Batch, Case

MLA_DIMS = ((576, 512), (512, 512), (288, 256))
_MOST_INTERPRETED_TILES = 400  # a few seconds' work


class TritonEngine:
    """Base class of a backend for an engine's Triton kernel.

    `call` is the class that launches the kernel. It has `MODULE`, `function` and `run`, and does not import
    checksame, so that a stand-alone script can contain it.
    """

    call: ClassVar[Any]
    # The argument that a feature needs. An older release that lacks it does not get that feature.
    keywords: ClassVar[Mapping[str, str]] = {}
    declare: Callable[..., Contract]

    def __init__(self, device: torch.device, **options: Any) -> None:
        if device.type != "cpu":
            require_gpu(device)
        elif not import_peer("triton").knobs.runtime.interpret:
            raise Unavailable("needs a CUDA device, or TRITON_INTERPRET=1")
        import_peer(self.call.MODULE)
        package = self.call.MODULE.partition(".")[0]
        self._call, self.version = self.call(**options), f"{package} {version_of(package)}"
        accepted = inspect.signature(self._call.function).parameters
        lacking: dict[str, Any] = {
            feature: False for feature, word in self.keywords.items() if word not in accepted
        }
        if device.type != "cpu" and torch.cuda.get_device_capability(device) < (8, 9):  # no e4m3 in Triton
            lacking |= dict.fromkeys(("fp8_cache", "fp8_query", "fp8_out", "fp8_per_token_head"), False)
        declared = self.declare(**options)
        mla_options = tuple(name for name in declared.mla_options if name not in lacking)
        self.contract = declared = replace(declared, mla_options=mla_options, **lacking)
        if device.type == "cpu":
            self.contract = replace(
                declared, emulated=True, declines=lambda case: declared.refusal(case) or self._too_slow(case)
            )

    @classmethod
    def standalone(cls, version: str, **options: Any) -> tuple[type, dict[str, Any]]:
        return cls.call, options

    @staticmethod
    def tiles(case: Case, queries: int, keys: int) -> int:
        """Estimate the steps of the kernel's inner loop for one request, over all its programs."""
        raise NotImplementedError

    def _too_slow(self, case: Case) -> str | None:
        tiles = sum(self.tiles(case, request.queries, request.keys) for request in case.requests)
        return "too large for Triton's interpreter" if tiles > _MOST_INTERPRETED_TILES else None

    def run(self, batch: Batch, out: Tensor) -> Any:
        return self._call.run(batch, out)


def asymmetric_window(case: Case) -> str | None:
    """Return a refusal if a non-causal window reaches further to one side than to the other."""
    reach = max(case.qo_lens) - 1  # no key lies further to the right of a query
    left, right = (min(side, reach) if side >= 0 else reach for side in (case.window_left, case.window_right))
    return None if case.causal or left == right else "its non-causal window is as wide on both sides"


def joined_mla_pool(case: Case) -> str | None:
    return "needs ckv and k_pe in one pool" if case.kind == "mla" and case.pools != 1 else None


def split_decode_tiles(case: Case, queries: int, keys: int) -> int:
    return case.kv_heads * (case.group // 16 + 1) * (keys // 32 + 4) + case.q_heads // 2
