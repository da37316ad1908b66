"""Says which kernels may serve a plan. The planner's cost model picks among them."""

from functools import lru_cache

from checksame_kernels.arguments import check_choice
from checksame_kernels.chips import Chip
from checksame_kernels.settings import Settings
from checksame_kernels.variants import NARROW_ROWS, WIDE_ROWS, Operands, Variant, sm80_variant


def candidates(settings: Settings, chip: Chip, max_rows: int) -> list[Variant]:
    """`max_rows` is the most packed rows (queries x group) of any request."""
    variants = _variants(settings, chip)
    if settings.batch_invariant:
        return variants[-1:]  # the tile decides the order of sums, so the batch must not decide the tile
    return variants[:1] if max_rows <= NARROW_ROWS else variants


@lru_cache(maxsize=256)
def _variants(settings: Settings, chip: Chip) -> list[Variant]:
    """From narrow to wide."""
    check_choice("kernel", settings.kernel, ("auto", "sm80"))
    return every_variant(settings.operands, chip)


def every_variant(operands: Operands, chip: Chip) -> list[Variant]:
    tiles = (sm80_variant(operands, rows, chip) for rows in (NARROW_ROWS, WIDE_ROWS))
    return [variant for variant in tiles if variant]
