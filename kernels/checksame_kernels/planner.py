"""Calls csrc/common/planner.cpp, which cuts a batch into work items. Mirrors csrc/common/job.h."""

import ctypes
from ctypes import Structure, byref, c_double, c_int32, c_int64, c_uint64, c_void_p
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from checksame_kernels.build import build_planner
from checksame_kernels.params import fields
from checksame_kernels.settings import Settings
from checksame_kernels.validation import HostTable
from checksame_kernels.variants import Variant

HEADER_WORDS, ITEM_WORDS = 4, 12
MAX_SPLITS, INVARIANT_SPLITS = 128, 16
MAX_WAVES = 6  # the cost model stops splitting at this many items for each worker


class _Job(Structure):
    _fields_ = (
        *fields(c_uint64, "qo_indptr kv_indptr kv_lens"),
        *fields(c_int32, "requests group kv_heads causal window_left page_words"),
        *fields(c_int32, "rows keys one_query workers order splits batch_invariant"),
        *fields(c_int64, "max_partial_rows max_words"),
        *fields(c_double, "step step_memory item split merge merge_tile_row merge_spread_row"),
    )


class _Summary(Structure):
    _fields_ = (*fields(c_int64, "items partial_rows pages_offset words"), ("nanoseconds", c_double))


@dataclass(frozen=True)
class Room:
    """The cost model splits no further than these allow."""

    words: int
    workspace_bytes: int


@dataclass(frozen=True, eq=False)
class Schedule:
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
    pages, requests = table.pages.view(np.int32), len(table.kv_lens)
    job = _Job(
        *(array.ctypes.data for array in (table.qo_indptr, table.kv_indptr, table.kv_lens)),
        *(requests, settings.group, settings.kv_heads, settings.causal, settings.window_left),
        table.pages.itemsize // 4,
        *(variant.rows, variant.keys, variant.one_query, variant.workers, variant.order),
        *(splits or 0, settings.batch_invariant),
        room.workspace_bytes // partial_row_bytes(settings),
        room.words,
        *vars(variant.costs).values(),
    )
    summary = _Summary(words=len(pages) + likely_words(requests, table.tokens, settings, variant))
    words = np.empty(0, np.int32)
    while len(words) < summary.words:
        words = np.empty(summary.words, np.int32)
        _planner()(byref(job), byref(summary), words.ctypes.data, len(words), estimate)
    words[summary.pages_offset : summary.words] = pages
    workspace_bytes = summary.partial_rows * partial_row_bytes(settings)
    return Schedule(variant, words[: summary.words], summary.items, workspace_bytes, summary.nanoseconds)


def likely_words(requests: int, tokens: int, settings: Settings, variant: Variant) -> int:
    """Room for the items and counters of any plan whose splits the cost model chooses."""
    tiles = (tokens if variant.one_query else requests) + tokens * settings.group // variant.rows
    spread = MAX_WAVES * variant.workers
    return 2 * HEADER_WORDS + ITEM_WORDS * max(tiles, spread) + spread


@cache
def _planner() -> Any:
    plan = ctypes.CDLL(str(build_planner())).plan
    plan.argtypes, plan.restype = (c_void_p, c_void_p, c_void_p, c_int64, c_int32), None
    return plan
