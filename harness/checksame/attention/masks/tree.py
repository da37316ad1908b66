"""A tree of draft tokens, for speculative decoding: a query sees the cached keys, its ancestors and itself.

A request's queries are the nodes. Each has as its parent an earlier query of the request, or -1 for none.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from checksame.attention.feature import Draw, Keeps, Mistake
from checksame.attention.mask import MASK_KEEPS, PATTERN, Mask
from checksame.attention.per_request import carried_over, check_count, for_each_request, with_entry
from checksame.attention.places import Places, Shape
from checksame.basics.choices import Between, pick, seeded
from checksame.basics.tensors import offsets
from checksame.errors import require

Parents = tuple[int, ...]


@dataclass(frozen=True)
class Tree(Mask):
    tree: bool | Parents | tuple[Parents, ...] = False  # True: generated from the seed

    name = "tree"
    title = "the tree"
    example: ClassVar = {
        "tree": ((-1, 0, 0, 1, 1, 2, 5, -1, 6), (-1, -1, 1, 2, 0, 0, 3, 3, 7, 4, 9, 2), (-1,))
    }
    keeps = MASK_KEEPS | {Keeps.LONG_SUMS}
    needs_causal = True
    family = PATTERN
    data_keys = ("tree",)

    def _listed(self, shape: Shape) -> tuple[Parents, ...]:
        """Return each request's parents. One flat list is that of all tokens, or else of every request."""
        tree: Any = self.tree
        if tree is True:
            return tuple(_generate(seeded(shape.seed, "tree", *r), r[1]) for r in shape.requests)
        listed = for_each_request(tree, 1, shape)
        if listed is not tree and len(tree) == sum(shape.qo_lens):
            return tuple(tree[a:b] for a, b in pairwise(offsets(shape.qo_lens).tolist()))
        return listed

    @classmethod
    def suits(cls, shape: Shape) -> bool:
        return all(queries <= keys for _, queries, keys in shape.requests)

    def check(self, shape: Shape) -> None:
        require(
            self.suits(shape), "a tree needs a key for each query, but a request has more queries than keys"
        )
        if self.tree is not True:
            check_count("tree", listed := self._listed(shape), shape)
            for request, (parents, queries) in enumerate(zip(listed, shape.qo_lens, strict=True)):
                count = f"tree has {len(parents)} parents for request {request}, which has {queries} queries"
                require(len(parents) == queries, count)
                for node, parent in enumerate(parents):
                    wrong = f"query {node} of request {request} has the parent {parent}"
                    require(-1 <= parent < node, f"in the tree, {wrong}; it must be an earlier query, or -1")

    def resolve(self, shape: Shape) -> "Tree":
        return Tree(self._listed(shape))

    def fit(self, old: Shape, new: Shape) -> "Tree":
        """Keep each tree's first nodes, and add any further ones as a chain."""
        if self.tree is True:
            return self
        sources = zip(carried_over(self._listed(old), old, new), new.qo_lens, strict=True)
        return Tree(tuple((*parents[:m], *range(was - 1, m - 1)) for (parents, was, _), m in sources))

    @classmethod
    def unused(cls) -> Mapping[str, Any]:
        return {"tree_parents": None}

    def given(self, shape: Shape, device: torch.device, flat_mask: Callable[[], Tensor]) -> Mapping[str, Any]:
        return {"tree_parents": self.tables(device)[1].int()}

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any], shape: Shape) -> Mapping[str, Any]:
        parents, queries = arguments["tree_parents"], sum(shape.qo_lens)
        require(len(parents) == queries, f"tree_parents has {len(parents)} entries for {queries} queries")
        require(not torch.as_tensor(parents).is_floating_point(), "tree_parents must hold integers")
        return {"tree": parents}

    def arrays(self) -> tuple[np.ndarray, ...]:
        """Return each request's first node; and each node's parent, depth-first rank and subtree size."""
        listed: Any = self.tree
        ranks, sizes = zip(*map(_depth_first, listed), strict=True)
        by_node = (np.fromiter(chain.from_iterable(x), np.int64) for x in (listed, ranks, sizes))
        return offsets([len(parents) for parents in listed]), *by_node

    def _nodes(self, places: Places) -> tuple[Tensor, Tensor]:
        """Return the query's and the key's index among all nodes."""
        start, parent = self.tables(places.key.device)[:2]
        first = start[places.request]
        return (first + places.row).clamp(0, len(parent) - 1), (first + _key_row(places)).clamp(
            0, len(parent) - 1
        )

    def visible(self, places: Places) -> Tensor:
        (rank, size), (query, key) = self.tables(places.key.device)[2:], self._nodes(places)
        return (_key_row(places) < 0) | ((rank[key] <= rank[query]) & (rank[query] < rank[key] + size[key]))

    @classmethod
    def draw(cls, draw: Draw) -> "Tree":
        return cls(True)

    @property
    def query_reach(self) -> int:
        return 1

    def simpler(self, shape: Shape) -> Iterator["Tree"]:
        """Move towards a chain, which is the causal mask: a whole request at a time, then node by node."""
        listed = self._listed(shape)
        for request, parents in enumerate(listed):
            nodes = [node for node, parent in enumerate(parents) if parent != node - 1]
            whole = [tuple(range(-1, len(parents) - 1))] if nodes else []
            for plainer in chain(whole, (with_entry(parents, node, node - 1) for node in reversed(nodes))):
                yield Tree(with_entry(listed, request, plainer))

    def mistakes(self, scale: float) -> Iterator[Mistake]:
        yield from super().mistakes(scale)

        def parents(at: Places) -> tuple[Tensor, Tensor]:
            parent, (query, key) = self.tables(at.key.device)[1], self._nodes(at)
            return parent[query], parent[key]

        def parent_only(at: Places) -> Tensor:
            return (_key_row(at) < 0) | (at.age == 0) | (parents(at)[0] == _key_row(at))

        def with_siblings(at: Places) -> Tensor:
            return self.visible(at) | torch.eq(*parents(at))

        yield self.mistake(
            "parent-only", "lets a draft token see its parent but no older ancestor", parent_only
        )
        yield self.mistake("siblings", "lets a draft token see its earlier siblings", with_siblings)
        yield self.mistake(
            "without-prefix",
            "hides the cached keys from the draft tokens",
            lambda at: self.visible(at) & (_key_row(at) >= 0),
        )
        yield self.mistake(
            "first-node-for-all",
            "lets every draft token see the first one",
            lambda at: self.visible(at) | (_key_row(at) == 0),
        )
        from_start = "reads every request's tree from the start of tree_parents"
        yield self.misreading("of-first-request", from_start, Places.in_first_request)


def _key_row(places: Places) -> Tensor:
    """Return the query whose token a key is; negative for a cached key."""
    return places.key - (places.keys - places.queries)


def _depth_first(parents: Parents) -> tuple[list[int], list[int]]:
    """Number the nodes depth first. A node's subtree then has the ranks from its own to rank + size - 1."""
    size, rank = [1] * (len(parents) + 1), [0] * len(parents)  # the last entries are those of the parent -1
    for node in reversed(range(len(parents))):
        size[parents[node]] += size[node]
    next_rank = [0] * (len(parents) + 1)
    for node, parent in enumerate(parents):
        rank[node], next_rank[node] = next_rank[parent], next_rank[parent] + 1
        next_rank[parent] += size[node]
    return rank, size[:-1]


def _generate(between: Between, queries: int) -> Parents:
    """Draw a tree that is random, deep, a regular one of 2 or 3 branches, or several chains side by side."""
    width = pick(between, (2, 2, 3))
    rules: list[Callable[[int], int]] = [
        lambda node: between(-1, node - 1),
        lambda node: between(-1, node - 1),
        lambda node: max(-1, node - between(1, 3)),
        lambda node: (node - 1) // width,
        lambda node: max(-1, node - width),
    ]
    return tuple(map(pick(between, rules), range(queries)))
