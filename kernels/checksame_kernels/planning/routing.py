"""Says which kernels may serve a plan. The planner's cost model picks among them."""

from functools import lru_cache

from checksame_kernels.families import sm80, sm90
from checksame_kernels.families.settings import Settings
from checksame_kernels.families.variants import Variant
from checksame_kernels.planning.validation import HostTable
from checksame_kernels.runtime.chips import HOPPER, Chip

_MAX_TILES = 4  # for one request


def candidates(settings: Settings, chip: Chip, table: HostTable) -> list[Variant]:
    """A narrow tile is worth an estimate if each request takes few of them, or all of them run at once."""
    variants = every_variant(settings, chip)
    if settings.batch_invariant:
        # The tile decides the order of sums, so the batch must not decide the tile.
        return variants[:1] if settings.operands.mla and settings.group <= variants[0].rows else variants[-1:]
    max_rows, all_rows = table.max_queries * settings.group, table.tokens * settings.q_heads
    if max_rows <= variants[0].rows:
        return variants[:1]
    return [
        each
        for each in variants
        if max_rows <= _MAX_TILES * each.rows or all_rows <= each.workers * each.rows or each is variants[-1]
    ]


@lru_cache(maxsize=256)
def every_variant(settings: Settings, chip: Chip) -> list[Variant]:
    """From narrow to wide."""
    obstacle = sm90.obstacle(settings, chip)
    if settings.kernel == "sm90" and obstacle:
        raise ValueError(f'kernel is "sm90", but {obstacle}')
    wanted = settings.kernel == "sm90" or (settings.kernel == "auto" and chip.arch == HOPPER)
    hopper = [sm90.variant_for(settings, chip)] if wanted and not obstacle else []
    if hopper and (settings.kernel == "sm90" or settings.operands.mla):
        return hopper
    tiles = (sm80.variant_for(settings.operands, rows, chip) for rows in (sm80.NARROW_ROWS, sm80.WIDE_ROWS))
    return [variant for variant in tiles if variant] + hopper
