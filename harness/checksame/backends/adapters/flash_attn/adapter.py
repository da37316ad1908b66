"""flash-attn as a backend, in its four builds. FA3 also serves MLA."""

import copy
from typing import Any

import torch
from torch import Tensor

from checksame.backends.adapters.common import ANY_LENGTHS, deliver, import_peer, require_gpu, version_of
from checksame.backends.adapters.flash_attn.call import MODULES, FlashAttnCall
from checksame.backends.adapters.graphs import Graph, Padding, Replay, over_static_tables
from checksame.backends.protocol import Capacity, Contract, Unavailable, Unsupported
from checksame.problem import Batch, Case

_PAGE_MULTIPLES = {"vllm-fa3": 1, "vllm-fa2": 16, "standalone": 16, "upstream": 256}


class FlashAttn:
    def __init__(self, device: torch.device, build: str | None = None, paged: bool = True) -> None:
        require_gpu(device)
        build = _first_usable([build] if build else list(MODULES), device)
        self.contract, self._call = self.declare(build, paged), FlashAttnCall(build, paged)
        self.version = _version(build, version_of(_package(build)))

    @staticmethod
    def declare(build: str = "vllm-fa3", paged: bool = True) -> Contract:
        fa3, dims = build == "vllm-fa3", range(8, 257, 8)
        return Contract(
            head_dims=(*dims, (192, 128)) if fa3 else dims,
            page_multiple=_PAGE_MULTIPLES[build] if paged else 1,
            declines=_unserved_by_fa3 if fa3 else _unserved_by_fa2,
            **ANY_LENGTHS,
            mla=fa3,
            window=True,
            window_right=True,
            alibi=not fa3,
            soft_cap=True,
            sinks=fa3,
            fp8_cache=fa3,
            fp8_query=fa3,
            precision="fp8",
            mla_dims=((576, 512), (320, 256)),
            mla_options=("window", "soft_cap") if fa3 else (),
            hnd=True,
            pointers=not paged,
            empty_lse=None,  # an infinity, whose sign depends on whether the request was split
            same_bits=("rerun", "pages"),
        )

    @staticmethod
    def captures(build: str = "vllm-fa3", paged: bool = True) -> bool:
        return paged and build == "vllm-fa3"

    @staticmethod
    def standalone(version: str, build: str | None = None, paged: bool = True) -> tuple[type, dict[str, Any]]:
        """Return a script's call and options. Without `build`, take the one that `version` names."""
        number = version.partition(" ")[2].partition(",")[0]
        named = next((each for each in MODULES if _version(each, number) == version), "vllm-fa3")
        return FlashAttnCall, {"build": build or named, "paged": paged}

    def plan(self, batch: Batch) -> None:
        if batch.sinks is not None and not torch.equal(batch.sinks, batch.sinks.bfloat16().float()):
            raise Unsupported("takes sinks in bf16, which cannot hold these")
        self._call.plan(batch)

    def run(self, batch: Batch, out: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        result, lse = self._call.run(batch, out)
        return deliver(result, out), lse

    def capture(self, batch: Batch, capacity: Capacity) -> Replay:
        if not self.captures(self._call.build, self._call.paged):
            raise Unsupported("only paged FA3 is captured in graphs")
        static_batch, refill = over_static_tables(batch, Padding(capacity, batch.page_size))
        static = copy.copy(self)
        static._call = copy.copy(self._call)
        static.plan(static_batch)
        del static._call.planned["scheduler_metadata"]  # so the graph schedules from the live lengths
        return Graph(static_batch, refill, static.run)


def _unserved_by_fa3(case: Case) -> str | None:
    if case.sinks and (case.q_heads > 64 or case.qk_dim != case.v_dim):
        return "takes sinks only for at most 64 heads, with equal K and V head dims"
    if case.fp8_query != case.fp8_cache:
        return "takes q and the cache in fp8 only together"
    if case.fp8_query and (case.dtype != "bf16" or case.qk_dim % 16):
        return "in fp8, needs a bf16 output, and a head dim that is a multiple of 16"
    return None


def _unserved_by_fa2(case: Case) -> str | None:
    """Return why FA2 declines a case, or None.

    FA2 reshapes a GQA decode's q to [requests, group, ...], which assumes one query in every request.
    """
    if case.group > 1 and max(case.qo_lens) == 1 and 0 in case.qo_lens:
        return "its GQA decode needs a query in every request"
    return None


def _package(build: str) -> str:
    return MODULES[build].partition(".")[0]


def _version(build: str, number: str) -> str:
    return f"{_package(build)} {number}, FA{3 if build == 'vllm-fa3' else 2}"


def _first_usable(builds: list[str], device: torch.device) -> str:
    reasons = []
    for build in builds:
        try:
            require_gpu(device, hopper=build == "vllm-fa3")
            module, generation = import_peer(MODULES[build]), build.removeprefix("vllm-").upper()
            if build.startswith("vllm") and not getattr(
                module.flash_attn_interface, f"{generation}_AVAILABLE"
            ):
                raise Unavailable(f"this vllm has no {generation} kernels")
            if not hasattr(module, "flash_attn_varlen_func"):
                raise Unavailable(f"{module.__name__} has no flash_attn_varlen_func")
        except Unavailable as error:
            reasons.append(str(error))
        else:
            return build
    raise Unavailable("; ".join(dict.fromkeys(reasons)))
