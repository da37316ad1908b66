"""FlashAttention-4 (`flash_attn.cute`) as a backend. On Blackwell it also serves MLA, and splits the keys."""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor

from checksame.backends.adapters.common import ANY_LENGTHS, import_peer, require_gpu, version_of
from checksame.backends.adapters.flash_attn_4.call import MODULE, FlashAttn4Call
from checksame.backends.adapters.graphs import Graph, Padding, Replay, over_static_tables
from checksame.backends.protocol import Capacity, Contract, Unsupported
from checksame.basics.tensors import INT32_MAX
from checksame.problem import Batch, Case

_BLACKWELL = (10, 11)
_BY_MASK_MOD = frozenset({"chunked", "spans", "tree", "custom_mask"})
_KEY_TILES = (64, 80, 96, 112, 144)  # and their multiples


class FlashAttn4:
    def __init__(self, device: torch.device, paged: bool = True) -> None:
        require_gpu(device)
        import_peer(MODULE)
        major = torch.cuda.get_device_capability(device)[0]
        self.contract, self._call = self.declare(paged, major), FlashAttn4Call(paged, major in _BLACKWELL)
        self.version = f"flash-attn-4 {version_of('flash-attn-4')}" + ", split-KV" * self._call.splits

    @staticmethod
    def declare(paged: bool = True, major: int = 9) -> Contract:
        """Return the contract. `major` is the first number of the GPU's compute capability."""
        step = 16 if paged and major == 9 else 8
        dims = (*range(step, 129, step), 256) if major in _BLACKWELL else range(step, 257, step)
        return Contract(
            head_dims=(*dims, (192, 128)),
            declines=partial(_unserved, paged),
            **ANY_LENGTHS,
            **dict.fromkeys(("window", "window_right", "chunked", "spans", "tree", "custom_mask"), True),
            mla=major in _BLACKWELL,
            soft_cap=True,
            sinks=True,
            alibi=major != 8,
            hnd=True,
            padded_q=True,
            pointers=not paged,
            same_bits=("rerun", "pages"),
        )

    @staticmethod
    def captures(paged: bool = True) -> bool:
        return paged

    @staticmethod
    def standalone(version: str, paged: bool = True) -> tuple[type, dict[str, Any]]:
        return FlashAttn4Call, {"paged": paged, "splits": version.endswith("split-KV")}

    def plan(self, batch: Batch) -> None:
        self._call.plan(batch)

    def run(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return self._call.run(batch)

    def capture(self, batch: Batch, capacity: Capacity) -> Replay:
        call = copy.copy(self._call)
        call.plan(batch)
        if not call.paged or call.mask_tensors:
            raise Unsupported("only paged calls without a mask_mod are captured in graphs")
        static, refill = over_static_tables(batch, Padding(capacity, batch.page_size))
        return Graph(static, refill, lambda later, out: call.run(later))

    def merge_parts(self, batch: Batch, outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
        combine = import_peer(f"{MODULE}.interface").flash_attn_combine
        by_head = lses.transpose(1, 2).contiguous().transpose(1, 2)  # the queries must be adjacent
        out, lse = combine(outs.float()[:, None], by_head[:, None], out_dtype=outs.dtype)
        return out[0], lse[0]


def _unserved(paged: bool, case: Case) -> str | None:
    if case.alibi and case.logits_soft_cap:
        return "takes either a soft cap or a score_mod"
    if paged and "nan_slots" in case.features and any(case.page_size % tile == 0 for tile in _KEY_TILES):
        return "its manual asks for finite values in the rest of a last page, where pages hold whole tiles"
    if case.features & _BY_MASK_MOD and sum(r.queries * r.keys for r in case.requests) >= INT32_MAX:
        return "its mask_mod reads a flat mask, which must have fewer than 2^31 entries"
    return None
