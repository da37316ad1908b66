"""Lists of keys, one for each query token, as top-k attention takes them; and how a case generates them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from checksame.basics.hashing import hash_places

# "random": as from an indexer, unsorted, with -1 at the end if there are too few keys. "newest": a window,
# ascending. "short": random, of any length from 0. "holes": short, with -1 anywhere.
# "repeats": random, with some keys listed two or three times.
Style = Literal["random", "newest", "short", "holes", "repeats"]


@dataclass(frozen=True, eq=False)
class KeyList:
    """The lists that name keys of one pool."""

    prefix: str  # of the Batch's attributes for this pool
    entries: np.ndarray  # [tokens, width]: positions in the token's request, or -1
    lens: np.ndarray  # [tokens]: entries from here on do not count, whatever they hold

    def __post_init__(self) -> None:
        self.entries.flags.writeable = self.lens.flags.writeable = False  # the reference shares them

    @cached_property
    def valid(self) -> np.ndarray:
        """The entries, with -1 for each that does not count."""
        valid = np.where(np.arange(self.entries.shape[1]) < self.lens[:, None], self.entries, -1)
        valid.flags.writeable = False
        return valid


def extents(entries: np.ndarray) -> np.ndarray:
    """Return for each list the place after its last entry that is not -1."""
    return ((entries >= 0) * np.arange(1, entries.shape[1] + 1)).max(1, initial=0)


def generate(style: Style, width: int, choices: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """Choose for each token up to `width` numbers below its `choices`, seeded by its hash."""
    place = np.broadcast_to(np.arange(width), (len(choices), width))
    counts = np.minimum(choices, width)
    if style == "newest":
        return np.where(place < counts[:, None], (choices - counts)[:, None] + place, -1)
    if style == "repeats":  # a quarter of the places take the key of the place half as far in
        again = token_hashes(0, "repeats", np.zeros(width), np.arange(width)) ^ hashes[:, None]
        return _permuted(np.where(place < counts[:, None], place >> (again % 4 == 0), -1), choices, hashes)
    if style != "random":
        counts = some_of(counts, _rehashed(hashes, "count"))
    if style == "holes":  # scatter a list, or rotate it, so that whole tiles of entries are -1
        turn = _rehashed(hashes, "turn")[:, None]
        scattered = _permuted(place, np.full_like(choices, width), _rehashed(hashes, "scatter"))
        place = np.where(turn % 2, scattered, (place + turn // 2) % width)
    return _permuted(np.where(place < counts[:, None], place, -1), choices, hashes)


def some_of(most: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """Choose a count from 0 to `most` for each token: often an end of that range, or near a tile's edge."""
    way, draw = hashes % 8, hashes // 8
    any_count = draw % (most + 1)
    near_edge = any_count // 32 * 32 + draw // 4096 % 3 - 1
    return np.select([way == 0, way == 1, way <= 3, way == 4], [0, 1, most, near_edge], any_count).clip(
        0, most
    )


def token_hashes(seed: int, label: str, ids: np.ndarray, positions: np.ndarray) -> np.ndarray:
    return hash_places(seed, label, ids, positions).astype(np.int64) & 0x7FFFFFFF


def _rehashed(hashes: np.ndarray, label: str) -> np.ndarray:
    return token_hashes(0, label, hashes, hashes)


def _permuted(numbers: np.ndarray, sizes: np.ndarray, hashes: np.ndarray) -> np.ndarray:
    """Send each row's numbers through a permutation of range(size), at a cost that is independent of size.

    The permutation is one of the next power of two, repeated until it lands in range. -1 stays -1.
    """
    result = numbers.astype(np.int64).ravel()
    pending = np.flatnonzero(result >= 0)
    width = np.frexp(np.maximum(sizes - 1, 1))[1].astype(np.int64)
    keys = [_rehashed(hashes, f"round {number}") for number in range(3)]
    while len(pending):
        row, x = pending // numbers.shape[1], result[pending]
        mask, half = (1 << width[row]) - 1, (width[row] + 1) // 2
        for key in keys:
            x = (x * 0x2545F491 + key[row]) & mask
            x ^= x >> half
        result[pending] = x
        pending = pending[x >= sizes[row]]
    return result.reshape(numbers.shape)
