"""Dtypes, and small tensor and index helpers."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32}
FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
INT32_MAX = 2**31 - 1

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(tensor: Tensor) -> Tensor:
    """View a tensor as integers, so that NaN equals itself and fp8 can be indexed."""
    return tensor.view(_INTEGERS[tensor.element_size()])


def narrow_to(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Round to the nearest value of `dtype`. fp8 saturates, where torch's own cast may give NaN."""
    return (values.clamp(-FP8_MAX, FP8_MAX) if dtype == FP8 else values).to(dtype)


def widen(tensor: Tensor) -> Tensor:
    """Convert to float64. fp8 goes through fp16, which holds it exactly."""
    return (tensor.half() if tensor.dtype == FP8 else tensor).double()


def offsets(lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    """Return where each of consecutive runs starts, and where the last ends: [0, l0, l0 + l1, ...]."""
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)


def ragged(lengths: Sequence[int] | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For every item of consecutive runs, return which run it is in and its index within that run."""
    run = np.repeat(np.arange(len(lengths)), lengths)
    return run, np.arange(len(run)) - offsets(lengths)[run]


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy an array to the device without synchronising, which is slow when processes share a GPU."""
    return torch.from_numpy(np.require(array, requirements="W")).to(device, non_blocking=True)


def upload(arrays: Sequence[np.ndarray], dtype: type, device: torch.device) -> list[Tensor]:
    """Copy several arrays to the device in one transfer. Each starts at a multiple of 16 bytes."""
    starts = offsets([-(-array.size // 4) * 4 for array in arrays]).tolist()
    packed: np.ndarray = np.zeros(starts[-1], dtype)
    for start, array in zip(starts, arrays, strict=False):
        packed[start : start + array.size] = array.ravel()
    moved = to_device(packed, device)
    return [moved[start : start + a.size].view(a.shape) for start, a in zip(starts, arrays, strict=False)]
