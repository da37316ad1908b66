"""Dtypes, and small tensor and index helpers."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits(tensor: Tensor) -> Tensor:
    """A view as integers: NaN equals itself, and fp8 gains the indexing operators that it lacks."""
    return tensor.view(_INTEGERS[tensor.element_size()])


def narrow_to(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds to nearest. fp8 saturates, where torch's cast may give NaN."""
    return (values.clamp(-FP8_MAX, FP8_MAX) if dtype == FP8 else values).to(dtype)


def offsets(lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    """[0, l0, l0 + l1, ...]"""
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)


def ragged(lengths: Sequence[int] | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For the items of consecutive runs: which run each is in, and its place there."""
    run = np.repeat(np.arange(len(lengths)), lengths)
    return run, np.arange(len(run)) - offsets(lengths)[run]


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Without waiting for the device, which processes that share a GPU pay for dearly."""
    return torch.from_numpy(array).to(device, non_blocking=True)


def upload(arrays: Sequence[np.ndarray], dtype: type, device: torch.device) -> list[Tensor]:
    """The arrays on the device, in one copy. Each starts at a multiple of 16 bytes."""
    starts = offsets([-(-array.size // 4) * 4 for array in arrays]).tolist()
    packed: np.ndarray = np.zeros(starts[-1], dtype)
    for start, array in zip(starts, arrays, strict=False):
        packed[start : start + array.size] = array.ravel()
    moved = to_device(packed, device)
    return [moved[start : start + a.size].view(a.shape) for start, a in zip(starts, arrays, strict=False)]
