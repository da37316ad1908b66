"""Cuts ragged attention into dense blocks: long requests are split, and short ones are padded together."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from checksame.attention import Rows


class Tile(NamedTuple):
    """Consecutive queries of one request, and the range of keys that any of them sees."""

    keys: int
    queries: int
    slot: int  # of the first query, among the rows that are computed
    request: int
    first_query: int  # a position
    first_key: int


@dataclass(frozen=True)
class Budget:
    """Limits on the size of a block, in float64 elements."""

    block: int  # of a block's scores, queries or keys; one query and one KV head may exceed it
    padding: int  # the waste that costs as much as another block
    queries: int  # of a tile; fewer skip more of what a mask hides

    @classmethod
    def on(cls, device_type: str) -> "Budget":
        return cls(2**20, 2**16, 128) if device_type == "cpu" else cls(2**24, 2**23, 2048)


@dataclass(frozen=True)
class Block:
    """Tiles that are computed together, each padded by repeating its last query and its last key."""

    tiles: list[Tile]
    heads_at_once: int

    def indices(self) -> list[np.ndarray]:
        """Return index arrays with a row for each tile, of m queries and n keys.

        They are: the request [1], each query's index among the computed rows [m], its position [m], the keys
        [n], and whether each key is real and not padding [n].
        """
        keys, queries, slot, request, first_query, first_key = np.array(self.tiles).T[:, :, None]
        row = np.minimum(np.arange(queries.max()), queries - 1)
        column = np.arange(keys.max())
        key = first_key + np.minimum(column, keys - 1)
        return [request, slot + row, first_query + row, key, column < keys]


@dataclass(frozen=True)
class Gathered:
    """A block of single rows, each with a list of keys of its own."""

    rows: Rows
    slots: np.ndarray
    keys: np.ndarray  # [rows, n]; -1 for none
    heads_at_once: int

    def indices(self) -> list[np.ndarray]:
        """Return the same as `Block.indices`. Padding repeats a row's first key."""
        columns = [
            x[self.slots, None] for x in (self.rows.request, np.arange(len(self.rows.query)), self.rows.query)
        ]
        return [*columns, np.where(self.keys >= 0, self.keys, self.keys[:, :1]), self.keys >= 0]


def gathered(
    rows: Rows, lists: np.ndarray, shape: tuple[int, int, int], budget: Budget
) -> Iterator[Gathered]:
    """Group rows with lists of like length. `lists` is [rows, width], with -1 anywhere."""
    kv_heads, group, dim = shape
    counts = (lists >= 0).sum(1)
    pending = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
    while len(pending):
        longest = counts[pending[0]]
        slots, pending = np.split(
            pending, [max(1, budget.block // (kv_heads * (longest + group) * (group + dim)))]
        )
        yield Gathered(rows, slots, -np.sort(-lists[slots], axis=1)[:, :longest], kv_heads)


def _tiles(rows: Rows, first: np.ndarray, end: np.ndarray, most_rows: int, area: int) -> Iterator[Tile]:
    """Cut each run of consecutive rows into tiles of at most `most_rows` rows and about `area` scores."""
    slot = np.arange(len(first))
    begins_run = np.ones(len(slot), bool)
    begins_run[1:] = (rows.request[1:] != rows.request[:-1]) | (rows.query[1:] != rows.query[:-1] + 1)
    in_run = slot - np.maximum.accumulate(slot * begins_run)
    starts = np.flatnonzero(
        in_run % np.maximum(1, np.minimum(area // np.maximum(1, rows.keys), most_rows)) == 0
    )
    first_key = np.minimum.reduceat(first, starts)
    keys, queries = np.maximum.reduceat(end, starts) - first_key, np.add.reduceat(np.ones_like(slot), starts)
    columns = np.array([keys, queries, starts, rows.request[starts], rows.query[starts], first_key]).T
    return map(Tile._make, columns[keys > 0].tolist())


def blocks(
    rows: Rows, first: np.ndarray, end: np.ndarray, shape: tuple[int, int, int], budget: Budget
) -> Iterator[Block]:
    """Group rows, which see keys from `first` up to `end`, into blocks. `shape` is (kv_heads, group, dim).

    A row that is in no block sees no key.
    """
    kv_heads, group, dim = shape

    def size(queries: int, keys: int) -> int:
        """Count the elements of a tile under one KV head."""
        return queries * group * keys + (queries * group + keys) * dim

    def close(tiles: list[Tile], queries: int) -> Block:
        return Block(tiles, max(1, budget.block // (len(tiles) * size(queries, tiles[0].keys))))

    most_rows = min(budget.queries, budget.block // (group * dim))
    tiles: list[Tile] = []
    queries = useful = 0
    for tile in sorted(_tiles(rows, first, end, most_rows, budget.block // group), reverse=True):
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
