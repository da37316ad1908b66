"""The largest batch that a wrapper will plan, and the buffers that any such batch fits."""

from dataclasses import dataclass

from checksame_kernels import planner
from checksame_kernels.arguments import check_count
from checksame_kernels.planner import Room
from checksame_kernels.settings import Settings
from checksame_kernels.variants import Variant

WORKSPACE_BYTES = 64 << 20  # the most that the cost model spends on splits


@dataclass(frozen=True)
class Capacity:
    """The largest batch that a wrapper will plan. `pages` counts entries of `kv_indices`."""

    requests: int
    tokens: int
    pages: int

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            check_count(f"the capacity for {name}", value, least=0)


def room_for(capacity: Capacity, settings: Settings, variant: Variant, splits: int | None) -> Room:
    """The cost model makes do with the room that it finds. Forced and invariant splits need their worst."""
    row_bytes = planner.partial_row_bytes(settings)
    words = planner.likely_words(capacity.requests, capacity.tokens, settings, variant) + 2 * capacity.pages
    workspace_bytes = min(WORKSPACE_BYTES, planner.MAX_WAVES * variant.workers * variant.rows * row_bytes)
    if not (splits or settings.batch_invariant):
        return Room(words, workspace_bytes)

    keys = capacity.pages * settings.page_size
    if splits:
        tokens, parts = capacity.tokens, min(splits, -(-keys // variant.keys))
        split_tokens = tokens * parts * (parts > 1)
    else:
        tokens = min(capacity.tokens, planner.INVARIANT_QUERIES * capacity.requests)
        parts = planner.INVARIANT_SPLITS
        whole_parts = keys // planner.INVARIANT_KEYS  # and each request may begin one more
        split_tokens = min(tokens * parts, tokens + planner.INVARIANT_QUERIES * whole_parts)
    tiles = planner.most_tiles(capacity.requests, tokens, settings, variant)
    words += tiles * (planner.ITEM_WORDS * parts + settings.kv_heads)
    return Room(words, max(workspace_bytes, split_tokens * settings.q_heads * row_bytes))
