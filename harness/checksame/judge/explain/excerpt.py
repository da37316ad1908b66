"""A small piece of a call that a hypothesis can edit and recompute: some rows of one request, one KV head."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from checksame.attention import Attention, Places
from checksame.reference import Rounding
from checksame.reference.bounds import SMALLEST, bounds
from checksame.reference.softmax import Dense, Softmax, products, sinks_in, softmax


@dataclass(frozen=True)
class Excerpt:
    """Axes: m row, g query head of the group, n key, d channel. K and V are as the cache stores them."""

    request: int
    lengths: tuple[int, int]  # the whole request's queries and keys
    kv_head: int
    heads: Tensor  # g
    rows: Tensor  # m
    q: Tensor  # mgd
    k: Tensor  # nd
    v: Tensor  # nd
    hidden: Tensor  # mn
    sinks: Tensor | None  # g
    attention: Attention
    rounding: Rounding
    by_head: tuple[tuple[Tensor, Tensor], ...] = ()  # K and V for each query head, in place of `k` and `v`
    factor: float = 1.0  # on the output

    @property
    def queries(self) -> int:
        return self.lengths[0]

    @property
    def keys(self) -> int:
        """The keys of the excerpt, including any that a hypothesis has added."""
        return len(self.k)

    @property
    def places(self) -> Places:
        """The coordinates (request, head, query, key) of the scores [m, n], for the excerpt's first head."""
        places = Places.in_request(self.request, *self.lengths, self.rows)
        key = torch.arange(self.keys, device=self.k.device)[None]
        return replace(places, key=key, head=self.heads[:1, None])

    def hidden_under(self, attention: Attention | None = None, shift: int = 0) -> Tensor:
        """Return `hidden` for other masks, or with the queries `shift` positions later."""
        return ~(attention or self.attention).visible(self.places.shifted(shift))

    def with_scale(self, scale: float) -> "Excerpt":
        return replace(self, attention=replace(self.attention, scale=scale))

    def with_more_keys(self, k: Tensor, v: Tensor, hidden: Tensor | None = None) -> "Excerpt":
        """Append keys after the last one. By default every row sees them."""
        if hidden is None:
            hidden = self.hidden.new_zeros(len(self.q), len(k))
        k, v = torch.cat([self.k, k]), torch.cat([self.v, v])
        return replace(self, k=k, v=v, hidden=torch.cat([self.hidden, hidden], dim=1))

    def in_output_units(self, stored_v: Tensor) -> Tensor:
        """Scale stored values of V as the cache's and the output's formats do."""
        return self.attention.cache.decode(stored_v, "v") * self.attention.output.scale

    def _dense(self) -> Dense:
        flat = {name: x[None, None, :, None] for name, x in vars(self.places).items()}
        sinks = sinks_in(self.attention, self.sinks)
        return Dense(
            q=self.attention.query.decode(self.q)[None, None],
            k=self.attention.cache.decode(self.k, "k")[None, None],
            v=self.attention.cache.decode(self.v, "v")[None, None] * self.factor,
            places=replace(Places(**flat), head=self.heads[None, None, None, :, None]),
            hidden=self.hidden[None, None, :, None],
            sinks=None if sinks is None else sinks[None, None, None, :, None],
        )

    def _each_head(self) -> Iterator["Excerpt"]:
        for head, (k, v) in enumerate(self.by_head):
            one, sinks = slice(head, head + 1), None if self.sinks is None else self.sinks[head, None]
            yield replace(self, heads=self.heads[one], q=self.q[:, one], k=k, v=v, sinks=sinks, by_head=())

    def exact(self) -> Softmax:
        return softmax(self._dense(), self.attention)

    def out(self) -> Tensor:
        """Compute the output, mgd."""
        if self.by_head:
            return torch.cat([excerpt.out() for excerpt in self._each_head()], dim=1)
        out = self.exact().out[0, 0]
        return self.attention.output.store(out, out)[0]

    def out_and_bound(self) -> tuple[Tensor, Tensor]:
        if self.by_head:
            outs, limits = zip(*(excerpt.out_and_bound() for excerpt in self._each_head()), strict=True)
            return torch.cat(outs, dim=1), torch.cat(limits, dim=1)
        dense = self._dense()
        exact = softmax(dense, self.attention)
        bound = bounds(dense, exact, self.attention, self.rounding)[0][0, 0]
        return self.attention.output.store(exact.out[0, 0], bound.clamp_(min=SMALLEST))

    def out_by_scale(self) -> Callable[[float], Tensor]:
        """Return the output as a function of a factor on the softmax scale. q . k is computed only once."""
        dense = self._dense()
        scaled, gain = products(dense, self.attention), self.attention.output.scale
        return lambda factor: softmax(dense, self.attention, scaled * factor).out[0, 0] * gain

    def products(self) -> Tensor:
        """Compute scale * q . k, mgn, before score mods and masks."""
        return products(self._dense(), self.attention)[0, 0]

    def scores(self) -> Tensor:
        """Compute the final scores, mgn, as if no key were hidden."""
        return replace(self, hidden=torch.zeros_like(self.hidden)).exact().scores[0, 0]


Edit = Callable[[Excerpt], Excerpt]


@dataclass(frozen=True)
class Guess:
    """A hypothesis about what a kernel did, as an edit that works on any excerpt of the request."""

    cause: str
    summary: str
    edit: Edit
    alike: tuple["Guess", ...] = ()  # others with the same effect on the sampled rows
    caveat: str = ""  # why a match says little
