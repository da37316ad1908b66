"""The top-k MLA kernels: their tiles, and the cost model that picks a tile and a number of splits.

Every token has the same work, as far as the host can know, so there is no planner: a schedule is two numbers.
They are the same for all tokens of a batch, so that identical requests give identical bits.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from checksame_kernels.families.settings import MLA_LATENT_DIM
from checksame_kernels.families.variants import MEMORY_RATE
from checksame_kernels.runtime.arguments import ELEMENT_NAMES
from checksame_kernels.runtime.build import HOST, Specialisation
from checksame_kernels.runtime.chips import HOPPER, Chip

TOPK_DIMS = (576, 512)
HOPPER_ROWS = (8, 16, 32, 64)  # heads in a tile
PARTIAL_ROW_BYTES = 4 * (MLA_LATENT_DIM + 8)  # of PartialRows in csrc/common/partials.cuh

_HOPPER_SHARED_BYTES = 227 * 1024
MAX_SPLITS = 32
# Fitted to an H100 and an H200. A step of keys of 576 channels, by the heads in a tile: plain, and packed.
_STEP_NS = {8: (1250, 1650), 16: (1300, 1800), 32: (1880, 2400), 64: (1700, 2250)}
_MERGE_NS, _SPLIT_NS, _PARTIAL_RATE = 600.0, 100.0, 2500.0  # bytes a nanosecond, written and read again


class CacheFormat(NamedTuple):
    """A packed layout of a cached token; see csrc/topk/formats.cuh."""

    dim: int
    token_bytes: int
    apart_bytes: int  # of them, the scales that lie at the end of the page


CACHE_FORMATS = {"fp8_ds_mla": CacheFormat(576, 656, 0), "fp8_v4": CacheFormat(512, 584, 8)}


@dataclass(frozen=True)
class TopkOperands:
    """What a top-k kernel is compiled for."""

    dtype: torch.dtype
    dim: int
    cache_format: str | None  # None: the cache holds `dtype`

    @classmethod
    def packed(cls, cache_format: str) -> "TopkOperands":
        return cls(torch.bfloat16, CACHE_FORMATS[cache_format].dim, cache_format)

    @property
    def key_bytes(self) -> int:
        return CACHE_FORMATS[self.cache_format].token_bytes if self.cache_format else 2 * self.dim

    def specialise(self, source: str, threads: int, shared_bytes: int = 0, **defines: int) -> Specialisation:
        shared: dict[str, int | str] = {
            "ELEMENT": ELEMENT_NAMES[self.dtype],
            "QK_DIM": self.dim,
            "FORMAT": self.cache_format or "plain",
            "PACKED": int(bool(self.cache_format)),
        }
        return Specialisation(source, threads, shared_bytes, tuple((shared | defines).items()))


@dataclass(frozen=True)
class TopkVariant:
    """One tile shape of a top-k kernel."""

    kernel: Specialisation
    merge: Specialisation
    rows: int  # heads in a tile
    keys: int  # in a step
    workers: int  # blocks that run at once
    step_ns: float  # of a block that has its keys in time
    ticket_ns: float  # to start and end a tile

    @property
    def family(self) -> str:
        return self.kernel.source.partition("/")[0]

    def tiles(self, heads: int) -> int:
        return -(-heads // self.rows)

    def blocks(self, tickets: int) -> int:
        """Returns the grid size for `tickets` units of work. Hopper's persistent blocks each take several."""
        return min(tickets, self.workers) if self.family == "sm90" else tickets

    @property
    def name(self) -> str:
        return f"{self.family}-{self.rows}x{self.keys}"


class TopkSchedule(NamedTuple):
    variant: int  # its place in the plan's list
    splits: int


def hopper_obstacle(chip: Chip, sm_scale: float = 1.0) -> str | None:
    """Returns why the Hopper kernels cannot serve a plan, or None."""
    if chip.arch not in (HOPPER, HOST):
        return "the sm90 kernels need a GPU of compute capability 9.0"
    return None if sm_scale > 1e-30 else "the sm90 kernels need a positive sm_scale"


def family_for(kernel: str, chip: Chip, sm_scale: float = 1.0) -> str:
    """Returns the family that `plan(kernel=...)` stands for."""
    obstacle = hopper_obstacle(chip, sm_scale)
    if kernel == "sm90" and obstacle:
        raise ValueError(f'kernel is "sm90", but {obstacle}')
    return kernel if kernel != "auto" else "sm80" if obstacle or chip.arch == HOST else "sm90"


def variants_for(operands: TopkOperands, heads: int, family: str, chip: Chip) -> list[TopkVariant]:
    """Returns the family's candidate tiles for the cost model at this head count, from narrow to wide."""
    if family == "sm80":
        return [_sm80(operands, chip)]
    tiles = HOPPER_ROWS[1:] if heads > 16 else (16 if heads > 8 else 8,)
    return [_hopper(operands, rows, chip) for rows in tiles]


def best_schedule(
    variants: Sequence[TopkVariant], operands: TopkOperands, tokens: int, heads: int, keys: int, room: int
) -> TopkSchedule:
    """Returns the fastest schedule by the cost model whose partial results fit `room` bytes."""
    most_splits = max(1, min(MAX_SPLITS, room // max(tokens * heads * PARTIAL_ROW_BYTES, 1)))
    return min(
        (TopkSchedule(i, splits) for i in range(len(variants)) for splits in range(1, most_splits + 1)),
        key=lambda each: estimate(variants[each.variant], each.splits, operands, tokens, heads, keys),
    )


def estimate(
    variant: TopkVariant, splits: int, operands: TopkOperands, tokens: int, heads: int, keys: int
) -> float:
    """Returns the nanoseconds of a run, less its launch, if all lists are full."""
    tickets = tokens * variant.tiles(heads) * splits
    waves, steps = -(-tickets // variant.workers), -(-keys // (variant.keys * splits))
    blocks = waves * (steps * variant.step_ns + variant.ticket_ns)
    memory = tokens * keys * operands.key_bytes / (MEMORY_RATE * variant.workers)
    attention: float = (blocks**4 + memory**4) ** 0.25  # where the two are close, each slows the other
    merge = _MERGE_NS + splits * (_SPLIT_NS + tokens * heads * PARTIAL_ROW_BYTES / _PARTIAL_RATE)
    return attention + (merge if splits > 1 else 0.0)


def _merge_kernel(operands: TopkOperands, overlaps: bool) -> Specialisation:
    defines = (("ELEMENT", ELEMENT_NAMES[operands.dtype]), ("OVERLAPS", int(overlaps)))
    return Specialisation("topk/merge_topk.cu", MLA_LATENT_DIM // 4, defines=defines)


def _sm80(operands: TopkOperands, chip: Chip) -> TopkVariant:
    shared_bytes = 2 * operands.dim * (16 + 2 * 32) + 256
    shape = {"ROWS": 16, "KEYS": 32, "KEY_WARPS": 2, "CHANNEL_WARPS": 2, "STAGES": 2, "V_DIM": MLA_LATENT_DIM}
    features = {"MLA": 1, "FP8_CACHE": 0, "FP8_QUERY": 0, "FUSED_ROPE": 0, "GENERAL_MASKS": 0}
    kernel = operands.specialise("sm80/topk.cu", 128, shared_bytes, **shape, **features)
    workers = chip.multiprocessors * (chip.shared_bytes // (shared_bytes + 1024))
    return TopkVariant(kernel, _merge_kernel(operands, False), 16, 32, workers, 3000.0, 3000.0)


def _hopper(operands: TopkOperands, rows: int, chip: Chip) -> TopkVariant:
    packed = bool(operands.cache_format)
    kernel = _wide(operands) if rows == 64 else _narrow(operands, rows)
    step_ns = _STEP_NS[rows][packed] * operands.dim / 576
    ticket_ns = 3500.0 if rows == 64 else 800.0 + 25.0 * rows
    merge = _merge_kernel(operands, True)
    return TopkVariant(kernel, merge, rows, 64, chip.multiprocessors, step_ns, ticket_ns)


def _narrow(operands: TopkOperands, rows: int) -> Specialisation:
    """Returns the build of sm90/topk_narrow.cu for a tile of `rows` heads.

    It has as many stages and spare panels as fit in shared memory beside the queries and any packed keys.
    """
    stages, spares = (2, 2) if operands.cache_format else {8: (3, 3), 16: (3, 2), 32: (2, 2)}[rows]
    warps = 8 if operands.cache_format else 4
    ring = {"ROWS": rows, "STAGES": stages, "SPARES": spares, "LOADING_WARPS": warps}
    return operands.specialise("sm90/topk_narrow.cu", 128 + 32 * warps, _HOPPER_SHARED_BYTES, **ring)


def _wide(operands: TopkOperands) -> Specialisation:
    """Returns the build of sm90/topk_wide.cu, whose tile has 64 heads.

    `held` counts the steps of 16 channels for which the queries stay in registers.
    """
    if operands.cache_format:
        threads, stages, warps, held = 512, 2, 4, 20
    else:
        threads, stages, warps, held = 384, 3, 8, 31 if operands.dim == 576 else 28
    ring = {"ROWS": 64, "STAGES": stages, "SPARES": stages, "LOADING_WARPS": warps}
    return operands.specialise("sm90/topk_wide.cu", threads, _HOPPER_SHARED_BYTES, HELD_STEPS=held, **ring)
