"""Checks tensors and numbers before a kernel sees them. Each error names the argument."""

import math
from collections.abc import Collection, Mapping
from numbers import Integral, Real

import torch
from torch import Tensor

from checksame_kernels.runtime.params import Rows

FP8 = torch.float8_e4m3fn
HALF_DTYPES = (torch.float16, torch.bfloat16)
ELEMENT_NAMES = {torch.float16: "Half", torch.bfloat16: "BFloat16", torch.float32: "Float"}  # in C++
CHUNK_BYTES = 16  # the width of the kernels' loads and stores


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; expected {' or '.join(map(repr, choices))}")


def check_count(name: str, value: int, least: int = 1) -> None:
    if not (type(value) is int or isinstance(value, Integral)) or not least <= value < 2**31:
        raise ValueError(f"{name} is {value!r}; expected a 32-bit integer of at least {least}")


def check_finite(name: str, value: float, *, positive: bool = False) -> None:
    if not isinstance(value, Real) or not math.isfinite(value) or (positive and value <= 0):
        raise ValueError(f"{name} is {value!r}; expected a finite{' positive' if positive else ''} number")


def check_tensor(
    name: str,
    tensor: Tensor,
    axes: Mapping[str, int | None],
    dtypes: Collection[torch.dtype],
    device: torch.device | None = None,
) -> None:
    """Checks shape, dtype and device. `axes` gives each axis's name and size; None allows any."""
    if not isinstance(tensor, Tensor):
        raise ValueError(f"{name} is a {type(tensor).__name__}; expected a tensor")
    shape = tensor.shape
    if len(shape) != len(axes) or any(n not in (None, m) for n, m in zip(axes.values(), shape, strict=True)):
        expected = ", ".join(axis if size is None else f"{axis}={size}" for axis, size in axes.items())
        raise ValueError(f"{name} has shape {list(shape)}; expected [{expected}]")
    check_choice(f"the dtype of {name}", tensor.dtype, dtypes)
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}; expected {device}")


def outer_strides(name: str, tensor: Tensor, alignment: int = CHUNK_BYTES) -> list[int]:
    """Checks that rows are dense and aligned, and returns the other axes' strides in bytes (0 for size 1)."""
    if not tensor.numel():
        return [0] * (tensor.ndim - 1)
    item = tensor.element_size()
    *strides, last = (step * item * (n > 1) for step, n in zip(tensor.stride(), tensor.shape, strict=True))
    if last not in (0, item) or (last == 0 and tensor.shape[-1] > 1):
        raise ValueError(f"{name} has strides {tensor.stride()}; its last axis must be dense")
    if math.gcd(tensor.data_ptr(), *strides) % alignment:
        raise ValueError(
            f"{name} has strides {tensor.stride()} and offset {tensor.storage_offset()}; "
            f"each row must begin at a multiple of {alignment} bytes"
        )
    return strides


def rows_of(name: str, tensor: Tensor, alignment: int = CHUNK_BYTES) -> Rows:
    """Checks and returns the strides of `[tokens, heads, dim]`. The launch adds the address."""
    return Rows(0, *outer_strides(name, tensor, alignment))


def check_writable(name: str, tensor: Tensor) -> None:
    if tensor.numel() and any(
        not step and n > 1 for step, n in zip(tensor.stride(), tensor.shape, strict=True)
    ):
        raise ValueError(f"{name} has strides {tensor.stride()}; an expanded tensor cannot be written")
