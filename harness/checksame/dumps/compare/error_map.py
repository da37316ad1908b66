"""Where in a tensor two sides differ, by token and head."""

import math
from dataclasses import dataclass

import numpy as np

from checksame.dumps.compare.results import Comparison
from checksame.dumps.compare.rows import Rows
from checksame.dumps.options import Options
from checksame.dumps.pair.aligned import align

_MOST_TOKENS, _MOST_HEADS = 512, 128
_BLOCK = 64  # channels, where the heads were dumped merged
_MOST_HEAD_DIM, _MLA_DIM = 256, 512


@dataclass(frozen=True)
class ErrorMap:
    errors: np.ndarray  # [heads, tokens], each the worst of its span; NaN where only one side is finite
    tokens: int
    token_span: int
    head_span: int
    heads: str  # what the second axis counts


def error_map(item: Comparison, options: Options) -> ErrorMap | None:
    """Return a pair's worst errors by head and token, or None if it has no elements.

    The second-to-last axis is taken for heads if the last has a head dim's size; all others count tokens.
    """
    if not item.elements:
        return None
    with np.errstate(all="ignore"):
        both = align(item.pair, options)
        rows, shape = Rows(both.a, both.b), both.a.shape
        by_head = len(shape) > 2 and (shape[-1] <= _MOST_HEAD_DIM or (shape[-1] == _MLA_DIM and shape[0] > 1))
        by_head |= len(shape) > 1 and bool(item.pair.a.sites) and shape[-1] <= _MLA_DIM
        blocks = 1 if by_head or rows.width % _BLOCK else rows.width // _BLOCK
        heads = shape[-2] if by_head else blocks
        tokens = -(-rows.size // (rows.width // blocks * heads))
        spans = math.ceil(heads / _MOST_HEADS), math.ceil(tokens / _MOST_TOKENS)
        errors = np.zeros((math.ceil(heads / spans[0]), math.ceil(tokens / spans[1])))
        for start, raw_a, raw_b in rows.chunks():
            if not rows.same_bits(raw_a, raw_b):
                found = _errors(rows, raw_a, raw_b, blocks)
                token, head = np.divmod(start // rows.width * blocks + np.arange(len(found)), heads)
                np.maximum.at(errors, (head // spans[0], token // spans[1]), found)
    label = "head" if by_head else f"block of {_BLOCK} channels" if blocks > 1 else "row"
    return ErrorMap(errors, tokens, spans[1], spans[0], label)


def _errors(rows: Rows, raw_a: np.ndarray, raw_b: np.ndarray, blocks: int) -> np.ndarray:
    """Split each row into `blocks` parts, and return each part's relative error, measured as a row's is."""
    a, b = (
        np.pad(x, (0, -len(x) % rows.width)).reshape(-1, rows.width // blocks)
        for x in rows.wide(raw_a, raw_b)
    )
    finite = np.isfinite(a) & np.isfinite(b)
    unshared = (~finite & (a != b) & ~(np.isnan(a) & np.isnan(b))).any(axis=1)
    a[~finite] = b[~finite] = 0
    norms = np.maximum(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=1))
    errors = np.linalg.norm(a - b, axis=1) / np.maximum(norms, rows.floor / blocks**0.5)
    return np.where(unshared, np.nan, np.nan_to_num(errors))
