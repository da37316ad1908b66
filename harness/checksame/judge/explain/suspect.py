"""The request that is most wrong, and the test that a hypothesis must pass on it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from checksame.basics.tensors import FP8, offsets, ragged
from checksame.judge.explain.evidence import Evidence
from checksame.judge.explain.scene import Hypothesis, Scene, widen
from checksame.judge.explain.words import named
from checksame.reference import Rounding, Truth, attend
from checksame.reference.bounds import as_fp8
from checksame.reference.softmax import hidden_keys

_SAMPLE = 6  # rows that hypotheses are fitted to
_SCORES_AT_ONCE = 2**21
_DECISIVE = 0.5  # of the error may remain; else a tiny excess would fit any tiny change


def shares(got: Tensor, want: Tensor, bound: Tensor) -> Tensor:
    """Of the bound. Equal infinities differ by 0, and NaN by infinity."""
    share = ((got.double() - want).abs_() / bound).nan_to_num_(nan=math.inf, posinf=math.inf)
    return share.masked_fill_(got.double() == want, 0)


def rounding_in(evidence: Evidence) -> Rounding:
    tokens = evidence.tokens
    return evidence.rounding or Rounding(tokens.q.dtype, quantised=tokens.k.dtype == FP8)


def truth_of(evidence: Evidence) -> Truth:
    truth = attend(evidence.tokens, evidence.qo_lens, evidence.kv_lens, evidence.options, evidence.rounding)
    if evidence.out_scale is None:
        return truth
    out, bound = as_fp8(truth.out, truth.out_bound, evidence.out_scale)
    return replace(truth, out=out, out_bound=bound)


def output_shares(evidence: Evidence, truth: Truth, out: Tensor) -> Tensor:
    """[queries, q_heads]: the largest of each."""
    largest = shares(widen(out), truth.out, truth.out_bound).amax(-1)
    if not evidence.judge_empty_rows:
        largest[torch.from_numpy(truth.empty_rows).to(largest.device)] = 0
    return largest


@dataclass(frozen=True)
class Fit:
    """What a fitted hypothesis aims at: the sample's rows as the kernel gave them."""

    scene: Scene
    got: Tensor  # mgd
    wrong: Tensor  # mg
    bound: Tensor  # mgd, around the right result

    def misfit(self, out: Tensor) -> float:
        """The root mean square error, in bounds."""
        error = float(((out - self.got) / self.bound)[self.wrong].square().mean().sqrt())
        return error if math.isfinite(error) else math.inf


class Suspect:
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
        self.wrong_rows: list[int] = self.wrong.any(1).nonzero().flatten().tolist()
        self.others = sorted(set(request[(largest > 1).any(1).cpu().numpy()].tolist()) - {self.request})
        self.group = evidence.tokens.q.shape[1] // evidence.tokens.k.shape[1]

    @property
    def where(self) -> str:
        heads = self.wrong.any(0).nonzero().flatten().tolist()
        some = f" ({named('head', heads)})" if len(heads) < self.wrong.shape[1] else ""
        return f"{named('row', self.wrong_rows)} of request {self.request}{some}"

    def stored(self, kv_head: int) -> tuple[Tensor, Tensor]:
        tokens = self.evidence.tokens
        return widen(tokens.k[self.key_span, kv_head]), widen(tokens.v[self.key_span, kv_head])

    def scene(self, rows: Tensor, heads: Tensor) -> Scene:
        """`heads` belong to one group."""
        evidence, tokens, kv_head = self.evidence, self.evidence.tokens, int(heads[0]) // self.group
        k, v = self.stored(kv_head)
        q_position, k_position = rows + self.keys - self.queries, torch.arange(self.keys, device=k.device)
        return Scene(
            *(self.request, self.queries, kv_head, heads),
            *(tokens.q[self.query_span][rows][:, heads].double(), k, v, q_position, k_position),
            hidden=hidden_keys(q_position[:, None], k_position, evidence.options),
            sinks=None if tokens.sinks is None else tokens.sinks[heads].double(),
            options=evidence.options,
            rounding=rounding_in(evidence),
            out_scale=evidence.out_scale,
        )

    def _wrong_in(self, kv_head: int) -> tuple[Tensor, Tensor]:
        """The rows and the heads."""
        wrong = self.wrong[:, kv_head * self.group : (kv_head + 1) * self.group]
        return wrong.any(1).nonzero().flatten(), wrong.any(0).nonzero().flatten() + kv_head * self.group

    def _fit(self, rows: Tensor, heads: Tensor) -> Fit:
        bound = self.truth.out_bound[self.query_span]
        parts = (whole[rows][:, heads] for whole in (self.got, self.wrong, bound))
        return Fit(self.scene(rows, heads), *parts)

    @cached_property
    def sample(self) -> Fit:
        rows, heads = self._wrong_in(self.head // self.group)
        return self._fit(_spread(rows, self.row), _spread(heads, self.head))

    def _everything(self) -> Iterator[Fit]:
        for kv_head in range(self.evidence.tokens.k.shape[1]):
            rows, heads = self._wrong_in(kv_head)
            if len(rows):
                for part in rows.split(max(1, _SCORES_AT_ONCE // (len(heads) * self.keys))):
                    yield self._fit(part, heads)

    @cached_property
    def _error(self) -> float:
        return self.sample.misfit(self.sample.scene.out())

    def reproduced_by(self, hypothesis: Hypothesis) -> bool:
        """Every wrong row and head of the request lies within the bounds of the edited call."""
        if not self.sample.misfit(hypothesis.edit(self.sample.scene).out()) < _DECISIVE * self._error:
            return False
        return _within(self.sample, hypothesis) and all(_within(f, hypothesis) for f in self._everything())


def _within(fit: Fit, hypothesis: Hypothesis) -> bool:
    return bool((shares(fit.got, *hypothesis.edit(fit.scene).out_and_bound())[fit.wrong] <= 1).all())


def _spread(numbers: Tensor, worst: int) -> Tensor:
    evenly = torch.linspace(0, len(numbers) - 1, _SAMPLE - 1, device=numbers.device).round().long()
    return torch.cat([numbers[evenly], numbers.new_tensor([worst])]).unique()
