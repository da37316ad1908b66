"""Calls csrc/common/planner.cpp, which cuts a batch into work items. Mirrors csrc/common/job.h."""

import ctypes
import struct
from ctypes import Structure, addressof, c_double, c_int32, c_int64, c_void_p
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from checksame_kernels.families.settings import Settings
from checksame_kernels.families.variants import Variant
from checksame_kernels.planning.validation import HostTable
from checksame_kernels.runtime.build import build_planner
from checksame_kernels.runtime.params import fields

HEADER_WORDS, ITEM_WORDS = 4, 12
MAX_SPLITS = 128
INVARIANT_KEYS, INVARIANT_SPLITS, INVARIANT_QUERIES = 2048, 16, 4
MAX_WAVES = 6  # the cost model stops splitting at this many items for each worker

_JOB = struct.Struct("3P14i2q10d")  # Job's pointers, 32-bit fields, two limits and Costs, in its order
_NO_BYTES = ctypes.c_char * 0


class _Summary(Structure):
    _fields_ = (*fields(c_int64, "items partial_rows pages_offset words"), ("nanoseconds", c_double))


class Room(NamedTuple):
    """The cost model splits no further than these allow."""

    words: int
    workspace_bytes: int


class Schedule(NamedTuple):
    variant: Variant
    words: NDArray[np.int32]  # the plan of csrc/common/plan.h
    items: int
    workspace_bytes: int
    nanoseconds: float  # estimated; 0 where there was no choice to make


def partial_row_bytes(settings: Settings) -> int:
    return 4 * (settings.operands.v_dim + 8)


def best_schedule(
    table: HostTable, settings: Settings, variants: list[Variant], splits: int | None, room: Room
) -> Schedule:
    schedules = [_schedule(table, settings, each, splits, room, len(variants) > 1) for each in variants]
    return min(schedules, key=lambda schedule: schedule.nanoseconds)


def _schedule(
    table: HostTable, settings: Settings, variant: Variant, splits: int | None, room: Room, estimate: bool
) -> Schedule:
    pages, requests, row_bytes = table.pages.view(np.int32), len(table.kv_lens), partial_row_bytes(settings)
    job = _JOB.pack(
        *(address_of(table.qo_indptr), address_of(table.kv_indptr), address_of(table.kv_lens)),
        *(requests, settings.group, settings.kv_heads, settings.causal, settings.window_left),
        table.pages.itemsize // 4,
        *(
            variant.rows,
            variant.keys,
            variant.one_query,
            variant.workers,
            variant.workers // variant.resident,
            variant.order,
        ),
        *(splits or 0, settings.batch_invariant, room.workspace_bytes // row_bytes, room.words),
        *vars(variant.costs).values(),
    )
    summary = _Summary(words=len(pages) + likely_words(requests, table.tokens, settings, variant))
    while True:
        words = np.empty(summary.words, np.int32)
        library().plan(job, addressof(summary), address_of(words), len(words), estimate)
        if summary.words <= len(words):
            break
    words = words[: summary.words]
    words[summary.pages_offset :] = pages
    return Schedule(variant, words, summary.items, summary.partial_rows * row_bytes, summary.nanoseconds)


def address_of(array: NDArray[np.int32]) -> int:
    """Several times quicker than `array.ctypes.data`."""
    return addressof(_NO_BYTES.from_buffer(array.data))


def most_tiles(requests: int, tokens: int, settings: Settings, variant: Variant) -> int:
    return (tokens if variant.one_query else requests) + tokens * settings.group // variant.rows


def likely_words(requests: int, tokens: int, settings: Settings, variant: Variant) -> int:
    """Room for the items and counters of any plan whose splits the cost model chooses."""
    tiles, spread = most_tiles(requests, tokens, settings, variant), MAX_WAVES * variant.workers
    return 2 * HEADER_WORDS + ITEM_WORDS * max(tiles, spread) + spread


@cache
def library() -> ctypes.CDLL:
    native = ctypes.CDLL(str(build_planner()))
    native.plan.argtypes, native.plan.restype = (c_void_p, c_void_p, c_void_p, c_int64, c_int32), None
    native.scan.argtypes = (c_void_p,)
    return native
