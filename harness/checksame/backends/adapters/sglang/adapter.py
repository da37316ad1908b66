"""SGLang's Triton decode and extend kernels as backends, with its merge."""

from typing import Any, ClassVar

from torch import Tensor

from checksame.backends.adapters.common import import_peer
from checksame.backends.adapters.sglang.call import OPS, DecodeCall, ExtendCall
from checksame.backends.adapters.triton_engines import (
    MLA_DIMS,
    TritonEngine,
    asymmetric_window,
    joined_mla_pool,
    split_decode_tiles,
)
from checksame.backends.protocol import Contract
from checksame.problem import Batch, Case

_BOTH: dict[str, Any] = {
    "head_dims": (*range(32, 257, 16), 512, (192, 128)),
    "mla": True,
    "mla_dims": MLA_DIMS,
    "mla_options": ("fp8_cache", "window", "soft_cap", "sinks"),
    "window": True,
    "soft_cap": True,
    "sinks": True,
    "alibi": True,
    "fp8_cache": True,
    "hnd": True,
    "freed_pages": True,
    "same_bits": ("rerun", "pages", "twins", "batch"),
}


class _Sglang(TritonEngine):
    keywords: ClassVar = {"alibi": "score_mod"}

    def plan(self, batch: Batch) -> None:
        self._call.plan(batch)

    def merge_parts(self, batch: Batch, outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
        merge = import_peer(f"{OPS}.merge_state").merge_state_triton
        out, lse = outs[0], lses[0]
        for part in zip(outs[1:], lses[1:], strict=True):
            out, lse = merge(out, lse, *part)
        return out, lse


def _unserved(case: Case) -> str | None:
    if case.kind == "paged" and case.page_padding and case.qk_dim != case.v_dim:
        return "has one index for K and V, which padded pages of two head dims do not allow"
    return joined_mla_pool(case)


class Decode(_Sglang):
    call = DecodeCall
    tiles = staticmethod(split_decode_tiles)

    @staticmethod
    def declare() -> Contract:
        return Contract(
            **_BOTH, declines=_unserved, prefill=False, lse_sinks=False, precision=_precision_of_decode
        )


def _precision_of_decode(case: Case) -> str:
    """Return the precision class.

    Groups of heads multiply in the cache's dtype. A single head rounds each product to 16 bits.
    """
    return "fp8" if case.group > 1 else "low"


class Extend(_Sglang):
    call = ExtendCall

    @staticmethod
    def declare(wide_dots: bool) -> Contract:
        return Contract(
            **_BOTH,
            declines=_unserved_by_extend,
            precision="fp32" if wide_dots else "fp8",
            no_queries=True,
            padded_q=True,
            window_right=True,
            tree=True,
            custom_mask=True,
        )

    @staticmethod
    def tiles(case: Case, queries: int, keys: int) -> int:
        return case.q_heads * (queries // 64 + 1) * (keys // 64 + 2)


def _unserved_by_extend(case: Case) -> str | None:
    if case.window_left == 0:
        return "takes a window of 0 as none"
    if case.alibi and not case.causal and max(case.qo_lens) > 1:
        return "its relative bias covers only the keys up to a query's own"
    return asymmetric_window(case) or _unserved(case)
