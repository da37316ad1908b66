"""The largest batch that a wrapper will plan, and the buffers that any such batch fits."""

from dataclasses import dataclass

from checksame_kernels.families.settings import Settings
from checksame_kernels.families.variants import Variant
from checksame_kernels.planning import planner, structs
from checksame_kernels.planning.masks import Masks, section_words
from checksame_kernels.planning.planner import Room
from checksame_kernels.runtime.arguments import check_count

WORKSPACE_BYTES = 64 << 20  # the most that the cost model spends on splits
_MOST_MASK_WORDS = 16 << 20  # a graph that needs more must be captured with its largest mask
_MOST_GRAPH_BYTES = 1 << 30  # a graph that needs more must be given its workspace


@dataclass(frozen=True)
class Capacity:
    """The largest batch that a wrapper will plan. `pages` counts entries of `kv_indices`."""

    requests: int
    tokens: int
    pages: int

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            check_count(f"the capacity for {name}", value, least=0)


def room_for(
    capacity: Capacity, settings: Settings, variant: Variant, splits: int | None, masks: Masks
) -> Room:
    """Returns the buffer sizes that `plan` reserves. The cost model splits only as far as they allow."""
    words = planner.likely_words(capacity.requests, capacity.tokens, settings, variant) + 2 * capacity.pages
    tokens, parts = _fixed_splits(capacity, settings, variant, splits)
    if parts > 1:
        tiles = planner.most_tiles(capacity.requests, tokens, settings, variant)
        words += tiles * (structs.ITEM_WORDS * parts + settings.kv_heads)
    if settings.operands.general_masks:
        words += _mask_words(capacity, settings, variant, masks, parts)
    rows = planner.MAX_WAVES * variant.workers * variant.rows
    return Room(words, min(WORKSPACE_BYTES, rows * planner.partial_row_bytes(settings)))


def graph_workspace_bytes(
    capacity: Capacity, settings: Settings, variant: Variant, splits: int | None
) -> int:
    """Returns the most workspace bytes that forced or batch-invariant splits need within `capacity`."""
    tokens, parts = _fixed_splits(capacity, settings, variant, splits)
    split_tokens = tokens * parts if parts > 1 else 0
    if not splits:  # batch-invariant: one part for every INVARIANT_KEYS keys of a request, and one more
        stretches = capacity.pages * settings.page_size // structs.INVARIANT_KEYS
        split_tokens = min(split_tokens, tokens + structs.INVARIANT_QUERIES * stretches)
    return min(_MOST_GRAPH_BYTES, split_tokens * settings.q_heads * planner.partial_row_bytes(settings))


def _mask_words(capacity: Capacity, settings: Settings, variant: Variant, masks: Masks, parts: int) -> int:
    """Returns the words of the mask section and the step lists, for the worst batch with such masks."""
    tiles = planner.most_tiles(capacity.requests, capacity.tokens, settings, variant)
    sparse_keys, bits = capacity.tokens + variant.keys, 0  # a tree hides only the batch's own tokens
    if masks.custom_mask is not None:
        sparse_keys = capacity.pages * settings.page_size
        bits = capacity.tokens * -(-sparse_keys // 32)
    elif masks.tree_parents is None:
        return section_words(capacity.tokens, settings.q_heads)
    counts = max(tiles * parts, planner.MAX_WAVES * variant.workers)  # one word for each work item
    lists = tiles * structs.SPARSE_STEP_WORDS * -(-sparse_keys // variant.keys)
    return section_words(capacity.tokens, settings.q_heads) + counts + min(bits + lists, _MOST_MASK_WORDS)


def _fixed_splits(
    capacity: Capacity, settings: Settings, variant: Variant, splits: int | None
) -> tuple[int, int]:
    """Returns the most tokens that forced or batch-invariant splits divide, and the most parts of each."""
    if splits:
        return capacity.tokens, min(splits, -(-capacity.pages * settings.page_size // variant.keys))
    if settings.batch_invariant:
        return min(capacity.tokens, structs.INVARIANT_QUERIES * capacity.requests), structs.INVARIANT_SPLITS
    return 0, 1
