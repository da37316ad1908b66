"""FlashMLA's kernels as backends, from the package flash_mla or from the copy inside vllm."""

import math
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor

from checksame.backends.adapters.common import (
    ANY_LENGTHS,
    deliver,
    dense_output,
    import_peer,
    require_gpu,
    version_of,
)
from checksame.backends.adapters.flashmla import fp8_call
from checksame.backends.adapters.flashmla.call import MODULES, FlashMlaCall
from checksame.backends.adapters.flashmla.sparse_call import SparseDecodeCall, SparsePrefillCall
from checksame.backends.protocol import Contract, Unavailable
from checksame.problem import Batch, Case

_SHARED = {"paged": False, "mla": True, "empty_lse": math.inf, "same_bits": ("rerun", "pages")}
_DENSE = {**_SHARED, "page_sizes": (64,), "no_keys": True, "more_queries_than_keys": True}
_SPARSE = {
    **_SHARED,
    **ANY_LENGTHS,
    "dtypes": "bf16",
    "top_k": True,
    "mla_dims": ((576, 512), (512, 512)),
    "mla_options": ("sinks",),
    "lse_sinks": False,
}


class FlashMla:
    """The dense decode, on a 16-bit cache."""

    def __init__(self, device: torch.device) -> None:
        self.contract, self.version = self.declare(), _installed(device, "flash_mla_with_kvcache")
        self._call = FlashMlaCall(_package(self.version))

    @staticmethod
    def declare() -> Contract:
        return Contract(**_DENSE, declines=_unserved_by_dense)

    @staticmethod
    def standalone(version: str) -> tuple[type, dict[str, Any]]:
        return FlashMlaCall, {"package": _package(version)}

    def plan(self, batch: Batch) -> None:
        self._call.plan(batch)

    def run(self, batch: Batch, out: Tensor | None = None) -> tuple[Tensor, Tensor]:
        result, lse = self._call.run(batch, dense_output(batch, out))
        return deliver(result, out), lse


class DenseFp8(fp8_call.DenseFp8Call):
    """The dense decode, with q and the cache in fp8."""

    def __init__(self, device: torch.device) -> None:
        require_gpu(device, hopper=True)
        import_peer(fp8_call.MODULE)
        self.contract, self.version = self.declare(), f"vllm {version_of('vllm')}"
        super().__init__()

    @staticmethod
    def declare() -> Contract:
        return Contract(
            **_DENSE,
            dtypes="bf16",  # of the output
            fp8_query=True,
            mla_options=("fp8_cache",),
            requires=("fp8_query", "fp8_cache"),
            declines=_unserved_by_dense,
            precision="fp8",
        )

    @staticmethod
    def standalone(version: str) -> tuple[type, dict[str, Any]]:
        return fp8_call.DenseFp8Call, {}


class SparseDecode(SparseDecodeCall):
    """Top-k attention on a cache of 656-byte or 584-byte tokens."""

    def __init__(self, device: torch.device) -> None:
        self.contract, self.version = self.declare(), _installed(device, "FlashMLASchedMeta")
        super().__init__(**self.standalone(self.version)[1])

    @staticmethod
    def declare() -> Contract:
        formats = ("fp8_ds_mla", "fp8_v4")
        return Contract(
            **_SPARSE,
            cache_formats=formats,
            extra_pool=True,
            repeated_keys=True,
            requires=("top_k", formats),
            declines=_unserved_by_sparse_decode,
        )

    @staticmethod
    def standalone(version: str) -> tuple[type, dict[str, Any]]:
        return SparseDecodeCall, {"module": MODULES[_package(version)]}


class SparsePrefill(SparsePrefillCall):
    """Top-k attention on a bf16 cache."""

    def __init__(self, device: torch.device) -> None:
        self.contract, self.version = self.declare(), _installed(device, "FlashMLASchedMeta")
        super().__init__(**self.standalone(self.version)[1])

    @staticmethod
    def declare() -> Contract:
        return Contract(**_SPARSE, requires="top_k", declines=_unserved_by_sparse_prefill)

    @staticmethod
    def standalone(version: str) -> tuple[type, dict[str, Any]]:
        release = Version(version.partition(" ")[2] or "0").release
        few_heads = _package(version) == "vllm" and release >= (0, 35)
        counts = (8, 16, 32, 64, 128) if few_heads else (64, 128)
        return SparsePrefillCall, {"module": MODULES[_package(version)], "head_counts": counts}


def _unserved_by_dense(case: Case) -> str | None:
    if len(set(case.qo_lens)) > 1:
        return "needs the same number of queries in every request"
    return "needs ckv and k_pe in one pool" if case.pools != 1 else None


def _unserved_by_sparse(case: Case) -> str | None:
    if not case.total_queries:
        return "needs a query"
    return "takes at most 128 heads" if case.q_heads > 128 else None


def _unserved_by_sparse_decode(case: Case) -> str | None:
    if case.extra_top_k and case.cache_format != "fp8_v4":
        return "has a second pool only for 584-byte tokens"
    return _unserved_by_sparse(case)


def _unserved_by_sparse_prefill(case: Case) -> str | None:
    if case.pools != 1 or case.page_padding % case.qk_dim:
        return "needs the cache as one matrix: one pool, and a page stride of whole rows"
    return _unserved_by_sparse(case)


def _package(version: str) -> str:
    return version.partition(" ")[0] or "vllm"


def _installed(device: torch.device, needed: str) -> str:
    """Return the name and version of the first package whose FlashMLA has the attribute `needed`."""
    require_gpu(device, hopper=True)
    reasons = []
    for package, module in MODULES.items():
        try:
            if hasattr(import_peer(module), needed):
                return f"{package} {version_of(package)}"
            reasons.append(f"the FlashMLA of {package} is too old for this kernel")
        except Unavailable as error:
            reasons.append(str(error))
    raise Unavailable("; ".join(reasons))
