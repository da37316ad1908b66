"""The tiles of csrc/sm80/attention.cu, which serves every feature on every chip."""

from dataclasses import dataclass

import torch

from checksame_kernels.families.settings import Operands, Settings
from checksame_kernels.families.variants import MEMORY_RATE, Costs, Family, Variant
from checksame_kernels.runtime.arguments import ELEMENT_NAMES
from checksame_kernels.runtime.build import Specialisation
from checksame_kernels.runtime.chips import Chip

NARROW_ROWS, WIDE_ROWS = 16, 64

# Bytes and floating-point operations in a nanosecond: of a block alone, and of a full multiprocessor.
_BLOCK_RATES, _MULTIPROCESSOR_RATES = (65.0, 1600.0), (52.0, 3500.0)
_LONE_SHARE = 0.65  # of a block's time, with eight warps instead of four
_ROTATION_BYTES = 4  # rotating a channel takes as long as so many


@dataclass(frozen=True)
class Tile:
    rows: int
    keys: int
    key_warps: int
    channel_warps: int
    stages: int
    resident: int  # blocks on a multiprocessor

    def shared_bytes(self, operands: Operands) -> int:
        """The size of SharedMemory in csrc/sm80/tiles.cuh, where a static_assert checks this number."""
        widened = 2 * operands.key_elements * _widens_in_shared_memory(operands, self.rows)
        loop = 2 * self.rows * operands.qk_dim + self.keys * (self.stages * operands.key_bytes + widened)
        loop += 4 * operands.qk_dim if operands.fused_rope else 128
        return max(loop, 4 * self.key_warps * self.rows * (operands.v_dim + 8) + 128)


SMALLEST_TILE = Tile(NARROW_ROWS, 16, 1, 4, 2, 1)  # for head dim 512 in 100 KB of shared memory
LONE_TILE = Tile(NARROW_ROWS, 256, 8, 1, 3, 1)  # for an fp8 decode too small for two blocks on each SM


def _widens_in_shared_memory(operands: Operands, rows: int) -> bool:
    return operands.fp8_cache and (operands.fused_rope or rows > NARROW_ROWS)


def _operand_bytes(operands: Operands, rows: int) -> int:
    """Returns the bytes per key that the matrix products read from shared memory, after any widening."""
    return 2 * operands.key_elements if _widens_in_shared_memory(operands, rows) else operands.key_bytes


def variant_for(operands: Operands, rows: int, chip: Chip) -> Variant | None:
    """The deepest pipeline that fits the chip, with two blocks to a multiprocessor if there is room."""
    narrow = rows == NARROW_ROWS
    shapes = [(64, 4, 1), (32, 2, 1)] if narrow else [(64, 1, 1), (32, 1, 1)]  # keys, their warps, channels'
    if operands.mla or operands.v_dim > 256:
        shapes = [(32, 2 if narrow else 1, 2)]
    elif narrow and _operand_bytes(operands, rows) <= 256:
        shapes.insert(0, (128, 4, 1))  # or too few bytes would be in flight
    pipelines = ((3, 2), (2, 2), (3, 1), (2, 1))  # stages, resident blocks
    tiles = [Tile(rows, *shape, *pipeline) for pipeline in pipelines for shape in shapes]
    for tile in [*tiles, SMALLEST_TILE] if narrow else tiles:
        if tile.shared_bytes(operands) <= chip.shared_for_each(tile.resident):
            return variant_of(tile, operands, chip)
    return None


def variant_of(tile: Tile, operands: Operands, chip: Chip) -> Variant:
    defines = {
        # fp8 widens to fp16 in one instruction, and to bf16 in four.
        "ELEMENT": ELEMENT_NAMES[torch.float16 if operands.fp8_query else operands.dtype],
        "QK_DIM": operands.qk_dim,
        "V_DIM": operands.v_dim,
        "MLA": int(operands.mla),
        "FP8_CACHE": int(operands.fp8_cache),
        "FP8_QUERY": int(operands.fp8_query),
        "FUSED_ROPE": int(operands.fused_rope),
        "GENERAL_MASKS": int(operands.general_masks),
        **{name.upper(): value for name, value in vars(tile).items()},
        "OUTPUT": ELEMENT_NAMES[operands.dtype],
    }
    threads = 2 * tile.rows * tile.key_warps * tile.channel_warps
    kernel = Specialisation("sm80/attention.cu", threads, tile.shared_bytes(operands), tuple(defines.items()))

    step_bytes = tile.keys * operands.key_elements * 2  # fp8 counts as widened
    step_bytes += tile.keys * operands.qk_dim * _ROTATION_BYTES * operands.fused_rope
    step_flops = 2 * tile.rows * tile.keys * (operands.qk_dim * tile.channel_warps + operands.v_dim)
    alone, shared = (
        step_bytes / byte_rate + step_flops / flop_rate
        for byte_rate, flop_rate in (_BLOCK_RATES, _MULTIPROCESSOR_RATES)
    )
    if tile == LONE_TILE:
        alone *= _LONE_SHARE
    costs = Costs(
        launch=500.0,
        step=alone,
        step_shared=shared / chip.multiprocessors,
        step_memory=tile.keys * operands.key_bytes / (MEMORY_RATE * chip.multiprocessors),
        item=1600.0 + 70.0 * tile.rows,
        split=40.0 * tile.rows,
        merge=2000.0,
        merge_split=10.0,
        merge_tile_row=4 * operands.v_dim / 20.0,
    )
    return Variant(
        kernel, tile.rows, tile.keys, tile.resident * chip.multiprocessors, costs, resident=tile.resident
    )


def _variants(settings: Settings, chip: Chip) -> list[Variant]:
    fitting = (variant_for(settings.operands, rows, chip) for rows in (NARROW_ROWS, WIDE_ROWS))
    variants, operands = [variant for variant in fitting if variant], settings.operands
    in_registers = operands.fp8_cache and not (operands.fused_rope or operands.general_masks)
    if (
        in_registers
        and operands.key_bytes <= 256
        and LONE_TILE.shared_bytes(operands) <= chip.shared_for_each(1)
    ):
        variants.insert(1, variant_of(LONE_TILE, operands, chip))
    return variants


FAMILY = Family("sm80", _variants)
