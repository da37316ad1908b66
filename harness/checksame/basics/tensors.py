"""Dtypes, and small tensor and index helpers."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, islice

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
    """Convert to contiguous float64. fp8 goes through fp16, which holds it exactly."""
    exact = tensor.half() if tensor.dtype == FP8 else tensor
    return exact.to(torch.float64, memory_format=torch.contiguous_format)


def offsets(lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    """Return where each of consecutive runs starts, and where the last ends: [0, l0, l0 + l1, ...]."""
    starts = np.zeros(len(lengths) + 1, np.int64)
    starts[1:] = lengths
    return starts.cumsum(out=starts)


def ragged(lengths: Sequence[int] | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For every item of consecutive runs, return which run it is in and its index within that run."""
    return np.arange(len(lengths)).repeat(np.asarray(lengths, np.int64)), counting(lengths)


def counting(lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    """Count from 0 within each of consecutive runs: [0, 1, ..., l0 - 1, 0, 1, ...]."""
    if len(lengths) < 2:
        return np.arange(sum(lengths), dtype=np.int64)
    counts = np.asarray(lengths, np.int64)
    ends = counts.cumsum()
    index = np.arange(ends[-1])
    index -= (ends - counts).repeat(counts)
    return index


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Copy an array to the device without synchronising, which is slow when processes share a GPU."""
    return torch.from_numpy(array if array.flags.writeable else array.copy()).to(device, non_blocking=True)


def upload(arrays: Sequence[np.ndarray], dtype: type, device: torch.device) -> list[Tensor]:
    """Copy several arrays to the device in one transfer. Each starts at a multiple of 16 bytes."""
    *starts, size = accumulate((-(-array.size // 4) * 4 for array in arrays), initial=0)
    packed: np.ndarray = np.zeros(size, dtype)
    views = []
    for start, array in zip(starts, arrays, strict=True):
        part = packed[start : start + array.size].reshape(array.shape)
        part[...] = array
        views.append((part.shape, [stride // part.itemsize for stride in part.strides], start))
    moved = to_device(packed, device)
    return [moved.as_strided(*view) for view in views]


def download(*groups: Sequence[Tensor]) -> list[list[float]]:
    """Read groups of scalars with one wait for the device. Those of a group have one dtype."""
    stacked = [torch.stack(list(group)).double() for group in groups if group]
    numbers = iter((torch.cat(stacked) if len(stacked) > 1 else stacked[0]).tolist() if stacked else ())
    return [list(islice(numbers, len(group))) for group in groups]


def differ(pairs: Iterable[tuple[Tensor, Tensor]]) -> list[bool]:
    """Return for each pair whether any bit differs, with one wait for the device."""
    return [bool(flag) for flag in download([(bits(a) != bits(b)).any() for a, b in pairs])[0]]
