"""The attention kernels that can serve a problem on a chip: their tiles, and what a step costs them."""

from dataclasses import dataclass

import torch

from checksame_kernels.arguments import ELEMENT_NAMES
from checksame_kernels.build import Specialisation
from checksame_kernels.chips import Chip

HEAD_DIMS = ((64, 64), (128, 128), (192, 192), (256, 256), (192, 128))  # (QK, V)
NARROW_ROWS, WIDE_ROWS = 16, 64

# An H100's rates, for each multiprocessor and nanosecond. Only their ratios matter, and those carry over.
_MEMORY_BYTES = 23.0  # its share of the device memory
_LOAD_BYTES = 55.0  # the most that it can pull alone
_MMA_FLOPS = 2400.0


@dataclass(frozen=True)
class Operands:
    """What an attention kernel is compiled for."""

    dtype: torch.dtype
    qk_dim: int
    v_dim: int
    mla: bool = False
    fp8_cache: bool = False
    fused_rope: bool = False

    @property
    def key_elements(self) -> int:
        return self.qk_dim + (0 if self.mla else self.v_dim)

    @property
    def key_bytes(self) -> int:
        return self.key_elements * (1 if self.fp8_cache else 2)


@dataclass(frozen=True)
class Costs:
    """In nanoseconds; see csrc/common/planner.cpp."""

    step: float
    step_memory: float
    item: float
    split: float
    merge_row: float


@dataclass(frozen=True)
class Variant:
    kernel: Specialisation
    rows: int
    keys: int
    workers: int  # blocks that run at once
    costs: Costs

    @property
    def name(self) -> str:
        return f"{self.kernel.source.partition('/')[0]}-{self.rows}x{self.keys}"


@dataclass(frozen=True)
class Sm80Tile:
    rows: int
    keys: int
    key_warps: int
    channel_warps: int
    stages: int
    resident: int  # blocks on a multiprocessor

    def shared_bytes(self, operands: Operands) -> int:
        """The size of SharedMemory in csrc/sm80/tiles.cuh, where a static_assert holds this to it."""
        widened = 2 * operands.key_elements if operands.fp8_cache else 0
        loop = 2 * self.rows * operands.qk_dim + self.keys * (self.stages * operands.key_bytes + widened)
        return max(loop, 4 * self.key_warps * self.rows * (operands.v_dim + 8) + 128)


def sm80_variant(operands: Operands, rows: int, chip: Chip) -> Variant | None:
    """The deepest pipeline that fits the chip, with two blocks to a multiprocessor if there is room."""
    narrow = rows == NARROW_ROWS
    shapes = [(64, 4, 1), (32, 2, 1)] if narrow else [(64, 1, 1), (32, 1, 1)]  # keys, their warps, channels'
    if operands.mla:
        shapes = [(32, 2 if narrow else 1, 2)]
    for resident, stages in ((2, 3), (2, 2), (1, 3), (1, 2)):
        for shape in shapes:
            tile = Sm80Tile(rows, *shape, stages, resident)
            if tile.shared_bytes(operands) <= chip.shared_for_each(resident):
                return sm80_variant_of(tile, operands, chip)
    return None


def sm80_variant_of(tile: Sm80Tile, operands: Operands, chip: Chip) -> Variant:
    defines = {
        "ELEMENT": ELEMENT_NAMES[operands.dtype],
        "QK_DIM": operands.qk_dim,
        "V_DIM": operands.v_dim,
        "MLA": int(operands.mla),
        "FP8_CACHE": int(operands.fp8_cache),
        "FUSED_ROPE": int(operands.fused_rope),
        **{name.upper(): value for name, value in vars(tile).items()},
    }
    threads = 2 * tile.rows * tile.key_warps * tile.channel_warps
    kernel = Specialisation("sm80/attention.cu", threads, tile.shared_bytes(operands), tuple(defines.items()))

    step_bytes = tile.keys * operands.key_bytes
    step_flops = 2 * tile.rows * tile.keys * (operands.qk_dim * tile.channel_warps + operands.v_dim)
    costs = Costs(
        step=max(step_bytes / _LOAD_BYTES, step_flops * tile.resident / _MMA_FLOPS),
        step_memory=step_bytes / (_MEMORY_BYTES * chip.multiprocessors),
        item=2000.0,
        split=700.0,
        merge_row=4 * operands.v_dim / 30.0,
    )
    return Variant(kernel, tile.rows, tile.keys, tile.resident * chip.multiprocessors, costs)
