"""Lays out the TMA tensor maps of KV pools and of MLA's queries. The launcher encodes them for each call."""

import math

from checksame_kernels.runtime.params import MapUnits, Pool, Rows, TensorMap

_ROW_AXIS = 1 << 30  # kRowAxis of csrc/sm90/ptx.cuh
_MAX_COORDINATE = 2**31 - 1

Axis = tuple[int, int, int]  # size, stride in bytes, size of a box


def of_pool(
    pool: Pool, pages: int, page_size: int, heads: int, dim: int, box_keys: int
) -> tuple[TensorMap, MapUnits]:
    """Returns a map with the axes channel, row, shift, wrap and page, which csrc/sm90/boxes.cuh explains.

    A map has at most five axes, so the head is a part of the channel. Where heads lie too far apart for a
    32-bit channel, it is a part of the page instead, which then counts in a common unit of both strides.
    """
    channels, page_stride = (heads - 1) * pool.head_stride // 2 + dim, pool.page_stride
    units = (pool.head_stride // 2, 1, 0)
    if channels > _MAX_COORDINATE:
        channels, page_stride = dim, math.gcd(pool.page_stride, pool.head_stride)
        units = (0, pool.page_stride // page_stride, pool.head_stride // page_stride)
        pages = (pages - 1) * units[1] + (heads - 1) * units[2] + 1
    if pages > _MAX_COORDINATE or pool.slot_stride >= 2**64 // _ROW_AXIS:
        raise ValueError(
            f"the cache's pages, slots and heads lie {pool.page_stride}, {pool.slot_stride} and "
            f'{pool.head_stride} bytes apart, which no tensor map can describe: plan with kernel="sm80"'
        )
    axes = (
        (_ROW_AXIS, pool.slot_stride, box_keys),
        (page_size + 1, pool.slot_stride, 1),
        (_ROW_AXIS + 1, 2**64 // _ROW_AXIS - pool.slot_stride, 1),
        (max(pages, 1), page_stride, 1),
    )
    return _map(pool.data, channels, *axes), MapUnits(*units)


def of_queries(q: Rows, tokens: int, heads: int, dim: int, box_rows: int) -> TensorMap:
    """Returns a map with the axes channel, head and token. A box holds whole queries, or a part of one."""
    head_axis = (heads, q.head_stride, min(heads, box_rows))
    return _map(q.data, dim, head_axis, (tokens, q.token_stride, box_rows // heads or 1))


def _map(address: int, channels: int, *axes: Axis) -> TensorMap:
    return TensorMap(address, channels, (*axes, (1, 0, 1), (1, 0, 1))[:4], len(axes))
