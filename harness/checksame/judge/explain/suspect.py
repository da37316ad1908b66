"""Picks the request with the worst error, and tests whether a hypothesis reproduces its wrong rows."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from checksame.attention import Places
from checksame.basics.tensors import offsets, ragged, widen
from checksame.judge.explain.evidence import Evidence
from checksame.judge.explain.excerpt import Excerpt, Guess
from checksame.judge.explain.words import named
from checksame.reference import Truth

_SAMPLE = 6  # rows that hypotheses are fitted to
_SCORES_AT_ONCE = 2**21
_DECISIVE = 0.5  # of the error may remain; else a tiny excess would fit any tiny change


def shares(got: Tensor, want: Tensor, bound: Tensor) -> Tensor:
    """Return error / bound for each element. Equal infinities differ by 0, and NaN by infinity."""
    share = ((got.double() - want).abs_() / bound).nan_to_num_(nan=math.inf, posinf=math.inf)
    return share.masked_fill_(got.double() == want, 0)


def output_shares(evidence: Evidence, truth: Truth, out: Tensor) -> Tensor:
    """Return the largest error / bound of each row and head: [queries, q_heads]."""
    largest = shares(widen(out), truth.out, truth.out_bound).amax(-1)
    return (
        largest if evidence.judge_empty_rows or truth.empty is None else largest.masked_fill_(truth.empty, 0)
    )


@dataclass(frozen=True)
class Fit:
    """An excerpt with the output that the kernel gave for it, which a hypothesis must reproduce."""

    excerpt: Excerpt
    got: Tensor  # mgd
    wrong: Tensor  # mg
    bound: Tensor  # mgd, around the right result

    def misfit(self, out: Tensor) -> float:
        """Return the root mean square distance from the kernel's wrong rows, in units of the bound."""
        error = float(((out - self.got) / self.bound)[self.wrong].square().mean().sqrt())
        return error if math.isfinite(error) else math.inf


class Suspect:
    """The request that holds the worst error: its rows, its heads and its output."""

    def __init__(self, evidence: Evidence, truth: Truth, largest: Tensor) -> None:
        self.evidence, self.truth = evidence, truth
        query, self.head = divmod(int(largest.argmax()), largest.shape[1])
        self.share = float(largest[query, self.head])
        request, row = ragged(evidence.qo_lens)
        self.request, self.row = int(request[query]), int(row[query])
        self.queries, self.keys = evidence.qo_lens[self.request], evidence.kv_lens[self.request]
        first_key = int(offsets(evidence.kv_lens)[self.request])
        self.query_span = slice(query - self.row, query - self.row + self.queries)
        self.key_span = slice(first_key, first_key + self.keys)
        self.got = widen(evidence.out[self.query_span])
        self.wrong = largest[self.query_span] > 1  # [rows, q_heads]
        if self._mask_depends_on_head():  # an excerpt has one mask, so only the worst head is explained
            self.wrong = self.wrong & (torch.arange(largest.shape[1], device=largest.device) == self.head)
        self.wrong_rows: list[int] = self.wrong.any(1).nonzero().flatten().tolist()
        self.others = sorted(set(request[(largest > 1).any(1).cpu().numpy()].tolist()) - {self.request})
        self.group = evidence.tokens.q.shape[1] // evidence.tokens.k.shape[1]

    def _mask_depends_on_head(self) -> bool:
        first = torch.zeros(1, dtype=torch.long, device=self.got.device)
        places = Places.in_request(self.request, self.queries, self.keys, first)
        heads = torch.arange(self.got.shape[1], device=first.device)
        return bool(self.keys) and len(self.evidence.attention.visible(places.under(heads))) > 1

    @property
    def where(self) -> str:
        heads = self.wrong.any(0).nonzero().flatten().tolist()
        some = f" ({named('head', heads)})" if len(heads) < self.wrong.shape[1] else ""
        return f"{named('row', self.wrong_rows)} of request {self.request}{some}"

    def stored(self, kv_head: int) -> tuple[Tensor, Tensor]:
        tokens = self.evidence.tokens
        return widen(tokens.k[self.key_span, kv_head]), widen(tokens.v[self.key_span, kv_head])

    def excerpt(self, rows: Tensor, heads: Tensor) -> Excerpt:
        """Cut out some rows under some query heads, which must share a KV head."""
        evidence, tokens, kv_head = self.evidence, self.evidence.tokens, int(heads[0]) // self.group
        places = Places.in_request(self.request, self.queries, self.keys, rows, int(heads[0]))
        return Excerpt(
            *(self.request, (self.queries, self.keys), kv_head, heads, rows),
            *(tokens.q[self.query_span][rows][:, heads].double(), *self.stored(kv_head)),
            hidden=~evidence.attention.visible(places),
            sinks=None if tokens.sinks is None else tokens.sinks[heads].double(),
            attention=evidence.attention,
            rounding=evidence.rounding,
        )

    def _wrong_in(self, kv_head: int) -> tuple[Tensor, Tensor]:
        """Return the rows and the query heads that are wrong under one KV head."""
        wrong = self.wrong[:, kv_head * self.group : (kv_head + 1) * self.group]
        return wrong.any(1).nonzero().flatten(), wrong.any(0).nonzero().flatten() + kv_head * self.group

    def _fit(self, rows: Tensor, heads: Tensor) -> Fit:
        bound = self.truth.out_bound[self.query_span]
        parts = (whole[rows][:, heads] for whole in (self.got, self.wrong, bound))
        return Fit(self.excerpt(rows, heads), *parts)

    @cached_property
    def sample(self) -> Fit:
        rows, heads = self._wrong_in(self.head // self.group)
        return self._fit(_spread(rows, self.row), _spread(heads, self.head))

    def samples(self) -> Iterator[Fit]:
        """Yield a few wrong rows and heads under each KV head that has any."""
        for kv_head in range(self.evidence.tokens.k.shape[1]):
            rows, heads = self._wrong_in(kv_head)
            if len(rows):
                yield self._fit(_spread(rows, int(rows[-1])), heads[:1])

    def _everything(self) -> Iterator[Fit]:
        for kv_head in range(self.evidence.tokens.k.shape[1]):
            rows, heads = self._wrong_in(kv_head)
            if len(rows):
                for part in rows.split(max(1, _SCORES_AT_ONCE // (len(heads) * self.keys))):
                    yield self._fit(part, heads)

    @cached_property
    def _error(self) -> float:
        return self.sample.misfit(self.sample.excerpt.out())

    def reproduced_by(self, guess: Guess) -> bool:
        """Return whether every wrong row and head of the request is within the edited call's bounds."""
        if not self.sample.misfit(guess.edit(self.sample.excerpt).out()) < _DECISIVE * self._error:
            return False
        return self.agrees_with(guess)

    def agrees_with(self, guess: Guess) -> bool:
        """Like `reproduced_by`, but also true for a hypothesis that makes no difference to these rows."""
        return _within(self.sample, guess) and all(_within(f, guess) for f in self._everything())


def _within(fit: Fit, guess: Guess) -> bool:
    return bool((shares(fit.got, *guess.edit(fit.excerpt).out_and_bound())[fit.wrong] <= 1).all())


def _spread(numbers: Tensor, worst: int) -> Tensor:
    evenly = torch.linspace(0, len(numbers) - 1, _SAMPLE - 1, device=numbers.device).round().long()
    return torch.cat([numbers[evenly], numbers.new_tensor([worst])]).unique()
