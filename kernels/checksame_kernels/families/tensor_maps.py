"""Describes pools and queries to Hopper's copy engine. Elements are 16 bits, and boxes 64 channels wide."""

import ctypes
from ctypes import c_uint32, c_uint64, c_void_p
from functools import lru_cache
from typing import NamedTuple

import torch

from checksame_kernels.runtime import driver
from checksame_kernels.runtime.params import Pool, Rows, TensorMap

_BOX_CHANNELS, _MAX_DIM = 64, 512
_UINT16, _NO_INTERLEAVE, _SWIZZLE_128, _PROMOTE_128, _ZERO_FILL = 1, 0, 3, 2, 0  # the driver's enumerations
_ROW_AXIS = 1 << 30

Axis = tuple[int, int, int]  # size, stride in bytes, size of a box


class Geometry(NamedTuple):
    address: int
    channels: int
    axes: tuple[Axis, ...]  # after the channels


def reaches(pool: Pool, heads: int) -> bool:
    """Whether a map can describe the pool. A head is a part of the channel, which has 32 bits."""
    return (heads - 1) * pool.head_stride // 2 + _MAX_DIM < 2**31 and pool.slot_stride < 2**64 // _ROW_AXIS


def of_pool(pool: Pool, pages: int, page_size: int, heads: int, dim: int, box_keys: int) -> Geometry:
    """The axes are channel (over all heads), row, shift, wrap and page; see csrc/sm90/boxes.cuh."""
    channels = (heads - 1) * pool.head_stride // 2 + dim
    axes = (
        (_ROW_AXIS, pool.slot_stride, box_keys),
        (page_size + 1, pool.slot_stride, 1),
        (_ROW_AXIS + 1, 2**64 // _ROW_AXIS - pool.slot_stride, 1),
        (max(pages, 1), pool.page_stride, 1),
    )
    return Geometry(pool.data, channels, axes)


def of_queries(q: Rows, tokens: int, heads: int, dim: int, box_rows: int) -> Geometry:
    """The axes are channel, head and token. A box holds as many whole queries as fit, or a part of one."""
    axes = (
        (heads, q.head_stride, min(heads, box_rows)),
        (max(tokens, 1), q.token_stride, box_rows // heads or 1),
    )
    return Geometry(q.data, dim, axes)


@lru_cache(maxsize=1024)
def encode(geometry: Geometry, device: torch.device, mapped: int) -> TensorMap:
    """`mapped` is any valid address, for an empty tensor: even a box of zeros touches the map's."""
    address, channels, axes = geometry._replace(address=geometry.address or mapped)
    if device.type == "cpu":  # the MapAxes of csrc/host/hopper.h
        padded = (*axes, (1, 0, 1), (1, 0, 1))[:4]
        return TensorMap((address, channels, *(number for axis in padded for number in axis)))

    sizes, strides, box = zip(*axes, strict=True)
    strides = tuple(stride if size > 1 else 16 for size, stride in zip(sizes, strides, strict=True))
    rank = 1 + len(axes)
    room = ctypes.create_string_buffer(2 * ctypes.sizeof(TensorMap))
    aligned = TensorMap.from_buffer(room, -ctypes.addressof(room) % 64)
    with driver.on_device(device):
        driver.call(
            "cuTensorMapEncodeTiled",
            *(ctypes.byref(aligned), _UINT16, rank, c_void_p(address)),
            *((c_uint64 * rank)(channels, *sizes), (c_uint64 * rank)(*strides)),
            *((c_uint32 * rank)(_BOX_CHANNELS, *box), (c_uint32 * rank)(*[1] * rank)),
            *(_NO_INTERLEAVE, _SWIZZLE_128, _PROMOTE_128, _ZERO_FILL),
        )
    # The driver may set this bit, which only suits a dense tensor; CUTLASS clears it too.
    aligned.opaque[1] &= ~(1 << 21)
    return aligned
