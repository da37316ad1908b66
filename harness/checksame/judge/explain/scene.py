"""Some rows of one request under one KV head, in a form that a hypothesis can edit."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from checksame.basics.tensors import FP8
from checksame.reference import Options, Rounding
from checksame.reference.bounds import as_fp8, bounds
from checksame.reference.softmax import Dense, Softmax, hidden_keys, softmax


def widen(tensor: Tensor) -> Tensor:
    return (tensor.half() if tensor.dtype == FP8 else tensor).double()


@dataclass(frozen=True)
class Scene:
    """Axes: m row, g query head of the group, n key, d channel. K and V are as stored, before any scale."""

    request: int
    queries: int  # of the whole request
    kv_head: int
    heads: Tensor  # g
    q: Tensor  # mgd
    k: Tensor  # nd
    v: Tensor  # nd
    q_position: Tensor  # m
    k_position: Tensor  # n
    hidden: Tensor  # mn
    sinks: Tensor | None  # g
    options: Options
    rounding: Rounding
    out_scale: float | None
    by_head: tuple[tuple[Tensor, Tensor], ...] = ()  # K and V for each query head, in place of `k` and `v`

    @property
    def keys(self) -> int:
        return len(self.k)

    @property
    def rows(self) -> Tensor:
        return self.q_position - (self.keys - self.queries)

    def mask(self, shift: Tensor | int = 0, **changes: Any) -> Tensor:
        """`hidden` under other options, with the queries `shift` positions later."""
        options = replace(self.options, **changes)
        return hidden_keys((self.q_position + shift)[:, None], self.k_position, options)

    def with_options(self, **changes: Any) -> "Scene":
        return replace(self, options=replace(self.options, **changes))

    def with_more_keys(self, k: Tensor, v: Tensor, hidden: Tensor | None = None) -> "Scene":
        """After the last key. By default every row sees them."""
        if hidden is None:
            hidden = self.hidden.new_zeros(len(self.q), len(k))
        return replace(
            self,
            k=torch.cat([self.k, k]),
            v=torch.cat([self.v, v]),
            k_position=torch.arange(self.keys + len(k), device=k.device),
            hidden=torch.cat([self.hidden, hidden], dim=1),
        )

    def _dense(self) -> Dense:
        return Dense(
            q=self.q[None, None],
            k=(self.k * self.options.k_scale)[None, None],
            v=(self.v * self.options.v_scale)[None, None],
            q_position=self.q_position[None, None, :, None],
            k_position=self.k_position[None, None],
            hidden=self.hidden[None, None, :, None],
            sinks=None if self.sinks is None else self.sinks[None, None, None, :, None],
        )

    def _each_head(self) -> Iterator["Scene"]:
        for head, (k, v) in enumerate(self.by_head):
            sinks = None if self.sinks is None else self.sinks[head, None]
            yield replace(self, q=self.q[:, head, None], k=k, v=v, sinks=sinks, by_head=())

    def exact(self) -> Softmax:
        return softmax(self._dense(), self.options)

    def out(self) -> Tensor:
        """mgd"""
        if self.by_head:
            return torch.cat([scene.out() for scene in self._each_head()], dim=1)
        out = self.exact().out[0, 0]
        return out if self.out_scale is None else as_fp8(out, out, self.out_scale)[0]

    def out_and_bound(self) -> tuple[Tensor, Tensor]:
        if self.by_head:
            outs, limits = zip(*(scene.out_and_bound() for scene in self._each_head()), strict=True)
            return torch.cat(outs, dim=1), torch.cat(limits, dim=1)
        dense = self._dense()
        exact = softmax(dense, self.options)
        out, bound = exact.out[0, 0], bounds(dense, exact, self.options, self.rounding)[0][0, 0]
        bound = bound.clamp_(min=2.0**-126)
        return (out, bound) if self.out_scale is None else as_fp8(out, bound, self.out_scale)

    def scores(self) -> Tensor:
        """mgn, without the mask."""
        return replace(self, hidden=torch.zeros_like(self.hidden)).exact().scores[0, 0]


@dataclass(frozen=True)
class Hypothesis:
    """`edit` must work on any rows and any KV head of the request."""

    cause: str
    summary: str
    edit: Callable[[Scene], Scene]
    alike: tuple["Hypothesis", ...] = ()  # others with the same effect on the sample
    caveat: str = ""  # why a match says little
