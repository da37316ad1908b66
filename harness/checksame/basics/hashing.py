"""Random numbers as a function of a logical place: integer arithmetic, so the same on every device."""

import zlib
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

_TABLE_BITS = 16
# Odd multipliers as signed 32-bit numbers; products wrap.
_FIRST, _SECOND = -1640531535, -2048144789
_MIX_STEPS = [(np.uint64(n), np.uint64(x)) for n, x in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))]
_LAST_SHIFT = np.uint64(31)
_AT_ONCE = 2**14  # places, whose temporaries stay in the processor's cache


def _mix(words: np.ndarray) -> np.ndarray:
    """Apply the SplitMix64 finaliser in place."""
    for shift, factor in _MIX_STEPS:
        words ^= words >> shift
        words *= factor
    words ^= words >> _LAST_SHIFT
    return words


@lru_cache(maxsize=16)
def _first_word(seed: int, label: str) -> np.ndarray:
    return _mix(_mix(np.array([seed], np.uint64)) + np.uint64(zlib.crc32(label.encode())))


def hash_places(seed: int, label: str, first: np.ndarray, *others: np.ndarray) -> np.ndarray:
    """Hash each place to an int32. The coordinates broadcast against each other."""
    words = _first_word(seed, label) + first.astype(np.uint64)
    for coordinate in others:
        words = _mix(_mix(words)) + coordinate.astype(np.uint64)
    return _finished(words)


def hash_runs(seed: int, label: str, ids: np.ndarray, lengths: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Return `hash_places(seed, label, ids.repeat(lengths), places)`, but mix each id only once."""
    words = _mix(_mix(_first_word(seed, label) + ids.astype(np.uint64))).repeat(lengths)
    words += places.astype(np.int64, copy=False).view(np.uint64)
    return _finished(words)


def _finished(words: np.ndarray) -> np.ndarray:
    """Mix the words once more, which overwrites them, and return their upper halves."""
    flat, hashes = words.reshape(-1), np.empty(words.size, np.uint32)
    for start in range(0, len(flat), _AT_ONCE):
        hashes[start : start + _AT_ONCE] = _mix(flat[start : start + _AT_ONCE]) >> np.uint64(32)
    return hashes.view(np.int32).reshape(words.shape)


@lru_cache
def _quantiles(device: torch.device) -> Tensor:
    """Tabulate the standard normal's quantiles.

    The grid is coarse enough that no maths library can round them differently.
    """
    size = 2**_TABLE_BITS
    exact = torch.special.ndtri((torch.arange(size, dtype=torch.float64, device="cpu") + 0.5) / size)
    return ((exact * 2**16).round() / 2**16).float().to(device)


@lru_cache(maxsize=256)
def _columns(heads: int, dim: int, device: torch.device) -> Tensor:
    return torch.from_numpy(hash_places(0, "column", np.arange(heads)[:, None], np.arange(dim))).to(device)


def normals(rows: Tensor, heads: int, dim: int) -> Tensor:
    """Generate standard normals [rows, heads, dim] in float32, from one int32 hash for each row.

    Adding heads or channels changes no value.
    """
    words = (rows.view(-1, 1, 1) ^ _columns(heads, dim, rows.device)).view(-1)
    words *= _FIRST
    words ^= words >> 15
    words *= _SECOND
    words >>= 32 - _TABLE_BITS
    words &= 2**_TABLE_BITS - 1
    return _quantiles(rows.device).index_select(0, words).view(-1, heads, dim)
