"""Reads which tokens each step holds, from the ids, positions, masks and lengths that were dumped."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from checksame.dumps import names
from checksame.dumps.entries import Dump, Entry
from checksame.dumps.tensors import Lazy

# What a step's bookkeeping tensors are called. Earlier spellings are preferred.
_SPELLINGS = {
    "ids": ("decoder_input_ids", "input_ids", "token_ids", "tokens", "input"),
    "positions": ("decoder_position_ids", "position_ids", "positions", "cache_position"),
    "masks": ("decoder_attention_mask", "attention_mask", "attn_mask"),
    "starts": ("cu_seq_lens_q", "cu_seqlens_q", "cu_seqlens", "query_start_loc", "qo_indptr"),
    "counts": ("extend_seq_lens", "query_lens", "num_actual_tokens", "num_token_non_padded"),
    "lengths": ("lengths", "seq_lens", "input_lengths"),
    "logit_rows": ("logits_indices", "logits_to_keep"),
}
_FIELDS = {word: name for name, words in _SPELLINGS.items() for word in words}
_LAST_WORD = re.compile(rf"(?:.*[./])?({'|'.join(_FIELDS)})", re.IGNORECASE)


@dataclass
class Step:
    """One forward pass. Arrays are [batch, tokens]; an engine's flat tokens are a batch of one."""

    live: np.ndarray  # False for padding
    ids: np.ndarray | None = None
    positions: np.ndarray | None = None
    has_past: bool | None = None  # whether its mask shows keys of earlier steps; None without a mask
    logit_rows: np.ndarray | None = None  # the flat rows that get logits, if they were dumped
    key_masks: list[np.ndarray] = field(default_factory=list)  # [batch, keys], also of an encoder
    has_encoder: bool = False
    sources: dict[str, Entry] = field(default_factory=dict)  # the entries of "ids" and "positions"


def steps_of(dump: Dump, guess: bool) -> dict[int | None, Step]:
    """Return the steps in order. With `guess`, one without ids or positions takes its tensors' shape."""
    found: dict[int | None, dict[str, Entry]] = defaultdict(dict)
    for entry in dump.entries:
        if (match := _LAST_WORD.fullmatch(entry.key.name)) and _is_bookkeeping(entry, match[1].lower()):
            found[entry.key.step].setdefault(match[1].lower(), entry)
    grids = _usual_grids(dump) if guess or found else {}
    steps = {
        number: _step(found.get(number, {}), grids.get(number), guess)
        for number in sorted({*found, *grids}, key=lambda number: math.inf if number is None else number)
    }
    return {number: step for number, step in steps.items() if step}


def _is_bookkeeping(entry: Entry, word: str) -> bool:
    value = entry.value
    if not isinstance(value, Lazy) or entry.call or not math.prod(value.shape):
        return False
    if _FIELDS[word] == "masks":
        return len(value.shape) == 2
    return "int" in value.dtype and (word != "input" or entry.key[1:3] == (None, "input"))


def _usual_grids(dump: Dump) -> dict[int | None, tuple[int, ...]]:
    """Return each step's most common shape without the channels: (batch, tokens) or (tokens,)."""
    counts: dict[int | None, Counter] = defaultdict(Counter)
    for entry in dump.entries:
        if entry.is_float and not entry.paged and not entry.call and len(entry.shape) in (2, 3):
            counts[entry.key.step][entry.shape[:-1]] += 1
    return {step: shapes.most_common(1)[0][0] for step, shapes in counts.items()}


def _step(entries: dict[str, Entry], grid: tuple[int, ...] | None, guess: bool) -> Step | None:
    def each(name: str) -> Iterator[Entry]:
        return (entries[word] for word in _SPELLINGS[name] if word in entries)

    def first(name: str) -> np.ndarray | None:
        return next((entry.numbers() for entry in each(name)), None)

    ids, positions = (x if x is None else np.atleast_2d(x) for x in (first("ids"), first("positions")))
    masks = [mask > 0 for entry in each("masks") if np.isin(mask := entry.numbers(), (0, 1)).all()]
    if ids is not None:
        shape = ids.shape
    elif positions is not None:
        # One row of positions may serve a whole batch. Flat tokens with heads look alike, and are commoner.
        shared = grid and positions.shape == (1, *grid[1:]) and grid[0] != positions.size
        shape = grid if grid and shared else positions.shape
    elif grid and (guess or masks or first("lengths") is not None):
        shape = (1, *grid)[-2:]
    else:
        return None
    if len(shape) != 2 or not math.prod(shape):
        return None
    step = Step(np.ones(shape, bool), ids, logit_rows=first("logit_rows"), key_masks=masks)
    step.has_encoder = "decoder_input_ids" in entries
    if positions is not None and positions.size == step.live.size:
        step.positions = positions.reshape(shape)
    elif positions is not None and positions.shape == (1, shape[1]):
        step.positions = np.broadcast_to(positions, shape)
    step.sources = {name: entry for name in ("ids", "positions") for entry in list(each(name))[:1]}
    own_mask = masks[0] if masks and ("decoder_attention_mask" in entries or not step.has_encoder) else None
    if own_mask is not None and len(own_mask) == shape[0] and own_mask.shape[1] >= shape[1]:
        step.live, step.has_past = own_mask[:, -shape[1] :], own_mask.shape[1] > shape[1]
    elif (count := _live_count(shape, first("starts"), first("counts"), first("lengths"))) is not None:
        step.live = np.arange(shape[1]) < np.reshape(count, (-1, 1))
    return step


def _live_count(
    shape: tuple[int, ...], starts: np.ndarray | None, counts: np.ndarray | None, lengths: np.ndarray | None
) -> np.ndarray | None:
    """Return how many tokens of each batch row are real, where lengths say so. The rest pad it."""
    if shape[0] == 1 and starts is not None:
        return starts.max()
    if shape[0] == 1 and counts is not None:
        return counts.sum()
    if lengths is not None and lengths.size == shape[0] > 1 and lengths.max() <= shape[1]:
        return lengths
    return None


def describes_the_batch(entry: Entry) -> bool:
    """Return whether this tensor only says how the step was put together, as masks and slot mappings do."""
    if names.is_token_ids(entry.key.name):
        return False
    return not entry.is_float or not math.prod(entry.shape) or "mask" in entry.key.name
