"""Calls csrc/planner/planner.cpp, which cuts a batch into work items and chooses its split-KV parts."""

import ctypes
from ctypes import c_void_p
from functools import cache
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from checksame_kernels.families.settings import Settings
from checksame_kernels.families.variants import Variant
from checksame_kernels.planning.structs import CONSTANTS, HEADER_WORDS, ITEM_WORDS, JOB, STRUCTS, SUMMARY
from checksame_kernels.planning.validation import HostTable, address_of
from checksame_kernels.runtime.build import Build
from checksame_kernels.runtime.params import layout_checks

MAX_WAVES = 6  # the cost model stops splitting at this many items for each worker
NO_MASKS = np.empty(0, np.int32)

_SummaryBytes = ctypes.c_char * SUMMARY.size
_NANOSECONDS = attrgetter("nanoseconds")


class Room(NamedTuple):
    """The sizes of the plan's buffer and the workspace. The cost model splits no further than they allow."""

    words: int
    workspace_bytes: int


class Schedule(NamedTuple):
    variant: Variant
    head: bytes  # the plan of csrc/common/plan.h, up to its mask section and page list
    words: int  # of the whole plan
    items: int
    workspace_bytes: int
    nanoseconds: float  # estimated; 0 where there was no choice to make


def partial_row_bytes(settings: Settings) -> int:
    """The workspace that one row of one split takes; see PartialRows in csrc/common/partials.cuh."""
    return 4 * (settings.operands.v_dim + 8)


def best_schedule(
    table: HostTable,
    masks: NDArray[np.int32],
    settings: Settings,
    variants: list[Variant],
    splits: int | None,
    room: Room,
) -> Schedule:
    """Plans the batch for each variant, and returns the plan that the cost model expects to be fastest."""
    row_bytes = partial_row_bytes(settings)
    batch = (
        *table.addresses,
        *(address_of(masks) if len(masks) else 0, len(masks), len(table.kv_lens)),
        *(settings.group, settings.kv_heads, settings.causal, settings.window_left),
        table.pages.itemsize // 4,
    )
    choices = (splits or 0, settings.batch_invariant, len(variants) > 1)
    limits = (room.workspace_bytes // row_bytes, room.words)
    schedules, summary = [], _SummaryBytes()
    for variant in variants:
        tile = (variant.rows, variant.keys, variant.one_query)
        workers = (variant.workers, variant.workers // variant.resident, variant.order)
        job = JOB.pack(*batch, *tile, *workers, *choices, *limits, *vars(variant.costs).values())
        address = library().plan(job, summary)
        items, partial_rows, _, masks_offset, _, words, nanoseconds = SUMMARY.unpack(summary)
        if not address:
            raise ValueError(f"the plan would take {4 * words} bytes; the limit is 8 GiB")
        head = ctypes.string_at(address, 4 * masks_offset)
        schedules.append(Schedule(variant, head, words, items, partial_rows * row_bytes, nanoseconds))
    return min(schedules, key=_NANOSECONDS)


def most_tiles(requests: int, tokens: int, settings: Settings, variant: Variant) -> int:
    """An upper bound on the tiles of query rows in such a batch."""
    return (tokens if variant.one_query else requests) + tokens * settings.group // variant.rows


def likely_words(requests: int, tokens: int, settings: Settings, variant: Variant) -> int:
    """An upper bound on the words of work items and counters, where the cost model chooses the splits."""
    tiles, spread = most_tiles(requests, tokens, settings, variant), MAX_WAVES * variant.workers
    return 2 * HEADER_WORDS + ITEM_WORDS * max(tiles, spread) + spread


def planner_build() -> Build:
    program = ['#include "planner/planner.cpp"', *layout_checks(STRUCTS, CONSTANTS)]
    return Build.of_library("planner", program, ["-O3"])


@cache
def library() -> ctypes.CDLL:
    native = planner_build().load(lambda path: ctypes.CDLL(str(path)))
    native.plan.restype = c_void_p
    native.write_masks.argtypes, native.write_masks.restype = (c_void_p, c_void_p), None
    return native
