"""Says which kernels may serve a plan. The planner's cost model picks among them."""

from functools import lru_cache

from checksame_kernels.families.registry import FAMILIES
from checksame_kernels.families.settings import Settings
from checksame_kernels.families.variants import Variant
from checksame_kernels.planning.validation import HostTable
from checksame_kernels.runtime.chips import Chip

_MAX_TILES = 4  # for one request


def candidates(settings: Settings, chip: Chip, table: HostTable) -> list[Variant]:
    """Returns the variants that the cost model should compare for this batch.

    The widest is always included. A narrower one is included if each request takes few of its tiles, or if
    all its tiles run at once.
    """
    variants = every_variant(settings, chip)
    if settings.batch_invariant:
        # The tile decides the order of sums, so the batch must not decide the tile.
        return variants[:1] if settings.operands.mla and settings.group <= variants[0].rows else variants[-1:]
    max_rows, all_rows = table.max_queries * settings.group, table.tokens * settings.q_heads
    if max_rows <= variants[0].rows:
        return [each for each in variants if each.rows == variants[0].rows]
    return [
        each
        for each in variants
        if max_rows <= _MAX_TILES * each.rows or all_rows <= each.workers * each.rows or each is variants[-1]
    ]


@lru_cache(maxsize=256)
def every_variant(settings: Settings, chip: Chip) -> list[Variant]:
    """Returns all variants that can serve the settings, from narrow to wide."""
    variants: list[Variant] = []
    for family in FAMILIES:
        if settings.kernel == family.name:
            if obstacle := family.obstacle(settings, chip):
                raise ValueError(f'kernel is "{family.name}", but {obstacle}')
            return family.variants(settings, chip)
        suits_chip = family.archs is None or chip.arch in family.archs
        if settings.kernel == "auto" and suits_chip and not family.obstacle(settings, chip):
            variants = ([] if family.always_fastest(settings) else variants) + family.variants(settings, chip)
    return variants
