"""Cuts ragged attention into dense blocks: long requests into pieces, and short ones padded together."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from checksame.reference.options import Options


class Tile(NamedTuple):
    """Consecutive queries of one request, and the keys that any of them sees."""

    keys: int
    queries: int
    q_start: int  # among all queries
    k_start: int  # among all keys
    q_position: int  # of the first query, in its request
    k_position: int


@dataclass(frozen=True)
class Budget:
    """In float64 elements."""

    block: int  # of a block's scores, queries or keys; one query and one KV head may exceed it
    padding: int  # the waste that costs as much as another block
    queries: int  # of a tile; fewer skip more of what a mask hides

    @classmethod
    def on(cls, device_type: str) -> "Budget":
        return cls(2**20, 2**16, 128) if device_type == "cpu" else cls(2**24, 2**23, 2048)


@dataclass(frozen=True)
class Block:
    """Padding repeats a tile's last query or key."""

    tiles: list[Tile]
    heads_at_once: int

    def indices(self) -> list[np.ndarray]:
        """Index and position of each query ([tiles, m]) and key ([tiles, n]); then which keys are real."""
        keys, queries, q_start, k_start, q_position, k_position = np.array(self.tiles).T[:, :, None]
        row = np.minimum(np.arange(queries.max()), queries - 1)
        column = np.arange(keys.max())
        key = np.minimum(column, keys - 1)
        return [q_start + row, q_position + row, k_start + key, k_position + key, column < keys]


def _tiles(
    qo_lens: Sequence[int], kv_lens: Sequence[int], options: Options, rows: int, area: int
) -> Iterator[Tile]:
    q_start = k_start = 0
    for m, n in zip(qo_lens, kv_lens, strict=True):
        step = max(1, min(rows, area // max(n, 1)))
        for row in range(0, m, step):
            queries, position = min(step, m - row), n - m + row
            first = max(0, position - options.window_left) if options.window_left >= 0 else 0
            end = position + queries if options.causal else n
            if end > first:
                yield Tile(end - first, queries, q_start + row, k_start + first, position, first)
        q_start, k_start = q_start + m, k_start + n


def blocks(
    qo_lens: Sequence[int],
    kv_lens: Sequence[int],
    options: Options,
    shape: tuple[int, int, int],
    budget: Budget,
) -> Iterator[Block]:
    """`shape` is (kv_heads, group, dim). Queries that are in no block see no key."""
    kv_heads, group, dim = shape

    def size(queries: int, keys: int) -> int:
        """For one KV head."""
        return queries * group * keys + (queries * group + keys) * dim

    def close(tiles: list[Tile], queries: int) -> Block:
        return Block(tiles, max(1, budget.block // (len(tiles) * size(queries, tiles[0].keys))))

    rows = min(budget.queries, budget.block // (group * dim))
    tiles: list[Tile] = []
    queries = useful = 0
    for tile in sorted(_tiles(qo_lens, kv_lens, options, rows, budget.block // group), reverse=True):
        own = kv_heads * size(tile.queries, tile.keys)
        if tiles:
            padded = (len(tiles) + 1) * kv_heads * size(max(queries, tile.queries), tiles[0].keys)
            if padded > min(budget.block, 1.5 * (useful + own) + budget.padding):
                yield close(tiles, queries)
                tiles, queries, useful = [], 0, 0
        tiles.append(tile)
        queries, useful = max(queries, tile.queries), useful + own
    if tiles:
        yield close(tiles, queries)
