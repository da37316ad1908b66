"""Helpers that the adapters share."""

from collections.abc import Mapping
from importlib import import_module, metadata
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from checksame.attention import OPTIONAL
from checksame.attention.mask import Mask
from checksame.backends.protocol import Unavailable
from checksame.problem import Batch, Rope

ANY_LENGTHS: Mapping[str, Any] = {"no_queries": True, "no_keys": True, "more_queries_than_keys": True}
# For a backend that takes `batch.mask`, which covers all of them.
EVERY_MASK: Mapping[str, Any] = {
    kind.name: True for kind in OPTIONAL if issubclass(kind, Mask) and "paged" in kind.kinds
}


def require_gpu(device: torch.device, hopper: bool = False) -> None:
    if device.type != "cuda":
        raise Unavailable("needs a CUDA device")
    if hopper and torch.version.hip:  # AMD's gfx90a and gfx942 also report the capability 9.x
        raise Unavailable("needs Hopper, and this torch is built for ROCm")
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8 or (hopper and major != 9):
        raise Unavailable(f"needs {'Hopper' if hopper else 'Ampere or newer'}, not sm_{major}{minor}")


def import_peer(name: str) -> ModuleType:
    try:
        return import_module(name)
    except Exception as error:  # a wheel built for another torch or CUDA fails in many ways
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise Unavailable(f"{error.name} is not installed") from error
        raise Unavailable(f"{name} does not load: {error}") from error


def version_of(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return str(getattr(import_module(package), "__version__", "unknown"))


def on_host(*arrays: np.ndarray) -> list[Tensor]:
    """Return parts of the page table on the CPU, as a server holds them, so that planning does not sync."""
    return [torch.from_numpy(array.astype(np.int32)) for array in arrays]


def step_rope_of(batch: Batch) -> Rope:
    serving = batch.case.serving
    if serving is None or serving.rope is None:
        raise ValueError("the case has no RoPE in place")
    return serving.rope


def caches_by_slot(batch: Batch) -> tuple[Tensor, Tensor]:
    """Return K and V as views of shape [pages, page_size, kv_heads, dim], whatever the layout."""
    k, v = batch.k_cache, batch.v_cache
    return (k.transpose(1, 2), v.transpose(1, 2)) if batch.layout == "HND" else (k, v)


def dense_output(batch: Batch, out: Tensor | None) -> Tensor:
    """Return `out` if it is contiguous, else a new buffer. For kernels that take no output strides."""
    if out is not None and out.is_contiguous():
        return out
    return torch.empty(batch.out_shape, dtype=batch.out_dtype, device=batch.device)


def deliver(result: Tensor, out: Tensor | None) -> Tensor:
    """Return the result in `out`, if one was given."""
    if out is None:
        return result
    return out if out.data_ptr() == result.data_ptr() else out.copy_(result)
