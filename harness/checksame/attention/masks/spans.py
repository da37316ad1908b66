"""Image spans and prefix LM: tokens of one span [a, b] all see each other, whatever the causal mask says.

Both ends are included, and a span is ignored unless a < b. A sliding window applies within spans only with
`clamp_spans`, as in Gemma 4. A prefix LM is the one span that starts at 0.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from checksame.attention.feature import Draw, Mistake
from checksame.attention.mask import PATTERN, Mask, Stage
from checksame.attention.per_request import carried_over, check_count, for_each_request, with_entry
from checksame.attention.places import Places, Rows, Shape
from checksame.basics.choices import Between, below, draw_length, pick, rarely, seeded
from checksame.basics.tensors import INT32_MAX
from checksame.errors import require

Span = tuple[int, int]
Listed = tuple[tuple[Span, ...], ...]  # for each request


@dataclass(frozen=True)
class Spans(Mask):
    spans: bool | tuple[Span, ...] | Listed = False  # True: generated from the seed
    clamp_spans: bool = False

    name = "spans"
    title = "the spans"
    example: ClassVar = {"spans": (((20, 33), (34, 37)), ((2, 6),), ((3, 22),)), "window_left": 7}
    needs_causal = True
    family = PATTERN
    often_with = ("window",)
    is_interval = True  # the spans that hold a query, and its causal range, all contain its own position

    @property
    def stage(self) -> Stage:
        return Stage.WIDEN_CAUSAL if self.clamp_spans else Stage.WIDEN

    def _listed(self, shape: Shape) -> Listed:
        if isinstance(self.spans, bool):
            return tuple(_generate(seeded(shape.seed, "spans", *r), *r[1:]) for r in shape.requests)
        return for_each_request(self.spans, 2, shape)

    def check(self, shape: Shape) -> None:
        if self.spans is not True:
            check_count("spans", listed := self._listed(shape), shape)
            for request, (spans, keys) in enumerate(zip(listed, shape.kv_lens, strict=True)):
                for a, b in spans:
                    where = f"request {request}, which has {keys} keys"
                    require(a >= b or (a >= 0 and b < keys), f"the span [{a}, {b}] lies outside {where}")

    def resolve(self, shape: Shape) -> "Spans":
        return replace(self, spans=tuple(tuple(s for s in own if s[0] < s[1]) for own in self._listed(shape)))

    def fit(self, old: Shape, new: Shape) -> "Spans":
        """Move each span with the end of its request, as the queries move."""
        if self.spans is True:
            return self
        sources = zip(carried_over(self._listed(old), old, new), new.kv_lens, strict=True)
        moved = ([(max(0, a + n - was), b + n - was) for a, b in spans] for (spans, _, was), n in sources)
        return replace(self, spans=tuple(tuple(s for s in own if s[0] < s[1]) for own in moved))

    @classmethod
    def unused(cls) -> Mapping[str, Any]:
        return {"spans": None, "clamp_spans": False}

    def given(self, shape: Shape, device: torch.device, flat_mask: Callable[[], Tensor]) -> Mapping[str, Any]:
        return {"spans": self.tables(device)[0].int(), "clamp_spans": self.clamp_spans}

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any], shape: Shape) -> Mapping[str, Any]:
        return arguments if "spans" in arguments else {}

    def arrays(self) -> tuple[np.ndarray]:
        """Return the spans as [requests, R, 2], padded with [0, 0]."""
        listed: Any = self.spans
        table = np.zeros((len(listed), max(1, *map(len, listed)), 2), np.int64)
        for request, spans in enumerate(listed):
            table[request, : len(spans)] = np.reshape(spans, (-1, 2))
        return (table,)

    def _ends(self, places: Places) -> tuple[Tensor, Tensor]:
        """Return a and b of the request's spans, along a new last axis."""
        a, b = self.tables(places.key.device)[0][places.request].unbind(-1)
        return a.masked_fill(a >= b, INT32_MAX), b

    def visible(self, places: Places) -> Tensor:
        return _shared(places, *self._ends(places))

    def key_range(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        a, b = np.moveaxis(self.arrays()[0][rows.request], -1, 0)
        inside = (a <= rows.query[:, None]) & (rows.query[:, None] <= b) & (a < b)
        return np.where(inside, a, INT32_MAX).min(1), np.where(inside, b + 1, 0).max(1)

    @classmethod
    def draw(cls, draw: Draw) -> "Spans":
        return cls(True, rarely(draw.between, 3))

    def simpler(self, shape: Shape) -> Iterator["Spans"]:
        listed = self._listed(shape)
        yield Spans(listed)
        for request, spans in enumerate(listed):
            for at, (a, b) in enumerate(spans):
                narrower = [(a, end) for end in below(b, a + 1)] + [(-x, b) for x in below(-a, 1 - b)]
                for others in (spans[:at] + spans[at + 1 :], *(with_entry(spans, at, s) for s in narrower)):
                    yield replace(self, spans=with_entry(listed, request, others))

    def mistakes(self, scale: float) -> Iterator[Mistake]:
        yield from super().mistakes(scale)
        clamps = "lets spans reach past the window" if self.clamp_spans else "clamps the spans to the window"
        yield Mistake("other-clamp", clamps, replace(self, clamp_spans=not self.clamp_spans))

        for name, summary, later_start, later_end, read in (
            ("end-excluded", "leaves out the last token of each span", 0, -1, None),
            ("start-excluded", "leaves out the first token of each span", 1, 0, None),
            ("end-late", "takes each span to end one token later", 0, 1, None),
            ("first-only", "reads only each request's first span", 0, 0, 1),
        ):
            yield self.mistake(name, summary, partial(self._with_other_ends, later_start, later_end, read))
        yield self.mistake(
            "joined",
            "lets tokens of different spans see each other",
            lambda at: self.visible(replace(at, key=at.query)) & self.visible(replace(at, query=at.key)),
        )
        yield self.misreading(
            "from-row", "finds a query's span by its row, not its position", Places.top_left
        )
        yield self.misreading(
            "of-first-request", "gives all requests the first's spans", Places.in_first_request
        )

    def _with_other_ends(self, later_start: int, later_end: int, read: int | None, places: Places) -> Tensor:
        a, b = self._ends(places)
        return _shared(places, a[..., :read] + later_start, b[..., :read] + later_end)


def _shared(places: Places, a: Tensor, b: Tensor) -> Tensor:
    """Return whether the key lies in a span that holds the query. Those spans join into one range."""
    inside = (a <= places.query[..., None]) & (places.query[..., None] <= b)
    return (a.where(inside, INT32_MAX).amin(-1) <= places.key) & (places.key <= b.where(inside, -1).amax(-1))


def _generate(between: Between, queries: int, keys: int) -> tuple[Span, ...]:
    """Draw disjoint spans. Most end among the queries, where they matter; some touch each other."""
    if keys < 2:
        return ()

    def position() -> int:
        match pick(between, ("query", "query", "query", "edge", "edge", "first", "last")):
            case "query":
                return between(max(0, keys - max(1, queries)), keys - 1)
            case "edge":
                return draw_length(between, keys) - 1
            case where:
                return 0 if where == "first" else keys - 1

    chosen = {position() for _ in range(pick(between, (0, 2, 2, 3, 4, 4, 6, 8)))}
    if rarely(between, 5):  # a prompt with many images: more spans than a kernel's fixed array may hold
        chosen |= {between(0, keys - 1) for _ in range(pick(between, (12, 40, 80)))}
    ends = sorted(chosen)
    spans = list(zip(ends[len(ends) % 2 :: 2], ends[len(ends) % 2 + 1 :: 2], strict=True))
    for at in range(1, len(spans)):
        if rarely(between, 3):
            spans[at] = (spans[at - 1][1] + 1, spans[at][1])
    return tuple(spans)
