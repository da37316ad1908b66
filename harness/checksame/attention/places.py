"""The logical coordinates that a feature may depend on. None of them involves pages or memory."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from checksame.basics.tensors import ragged, to_device


@dataclass(frozen=True)
class Shape:
    """The sizes of one call. Generated masks are a function of `seed` and each request's id and lengths."""

    qo_lens: tuple[int, ...]
    kv_lens: tuple[int, ...]
    q_heads: int
    head_dim: int
    ids: tuple[int, ...] = ()  # by default, each request's place in the batch
    seed: int = 0
    group: int = 1  # query heads for each KV head
    causal: bool = True
    v_dim: int = 0

    @property
    def requests(self) -> list[tuple[int, int, int]]:
        """(id, queries, keys) of each request."""
        return list(zip(self.ids or range(len(self.qo_lens)), self.qo_lens, self.kv_lens, strict=True))


class Rows(NamedTuple):
    """Query rows as host arrays of one length, for the question of which keys they can see at most."""

    request: np.ndarray
    query: np.ndarray  # the position: keys - queries + row
    keys: np.ndarray  # of the row's request

    @classmethod
    def of(cls, qo_lens: tuple[int, ...], kv_lens: tuple[int, ...]) -> "Rows":
        """List every row of a batch."""
        request, row = ragged(qo_lens)
        keys = np.array(kv_lens, np.int64)[request]
        return cls(request, keys - np.array(qo_lens, np.int64)[request] + row, keys)


@dataclass(frozen=True)
class Places:
    """The coordinates of some scores, as int64 tensors that broadcast against each other."""

    request: Tensor  # its place in the batch
    head: Tensor  # the query head
    query: Tensor  # the position: keys - queries + row; negative if the request has more queries than keys
    key: Tensor
    queries: Tensor  # the request's lengths
    keys: Tensor

    @classmethod
    def in_request(cls, request: int, queries: int, keys: int, rows: Tensor, head: int = 0) -> "Places":
        """Return the places [rows, keys] of one request under one head."""
        scalars = to_device(np.array([request, head, queries, keys]).reshape(4, 1, 1), rows.device)
        key = torch.arange(keys, device=rows.device)[None]
        return cls(scalars[0], scalars[1], rows[:, None] + (keys - queries), key, scalars[2], scalars[3])

    @property
    def row(self) -> Tensor:
        """The query's index within its request."""
        return self.query - (self.keys - self.queries)

    @property
    def age(self) -> Tensor:
        """How many positions the key lies behind the query; negative for a later key."""
        return self.query - self.key

    def under(self, heads: Tensor) -> "Places":
        """Return these places for each of some heads, along a new first axis."""
        places = Places(**{name: x[None] for name, x in vars(self).items()})
        return replace(places, head=heads.view(-1, *[1] * self.key.ndim))

    def shifted(self, positions: Tensor | int) -> "Places":
        """Return these places with the queries so many positions later."""
        return replace(self, query=self.query + positions)

    def top_left(self) -> "Places":
        """Return these places aligned top-left: each query's position is its row in the request."""
        return replace(self, query=self.row)

    def in_first_request(self) -> "Places":
        """Return these places with request index 0, as in a kernel that forgets to index by request."""
        return replace(self, request=torch.zeros_like(self.request))
