"""Holds a result to the float64 truth of its own inputs, and looks for what a wrong one did instead."""

import copy
import math
from dataclasses import replace

import torch
from torch import Tensor

from checksame.dumps.judgement import Judgement
from checksame.dumps.replay.loading import Loaded
from checksame.judge.explain import Evidence, Explanation
from checksame.judge.explain.finding import paging_of
from checksame.judge.explain.low_precision import fault_within_wide_bound
from checksame.judge.explain.lse import explain_lse
from checksame.judge.explain.search import search
from checksame.judge.explain.suspect import Suspect, output_shares, rounding_in, shares, truth_of
from checksame.judge.explain.words import named
from checksame.problem import Batch
from checksame.problem.describe import count
from checksame.reference import Precision, Truth

_SYMPTOMS = ("unexplained", "nan", "zeros", "empty-rows", "misplaced-output")
_LISTED_REQUESTS = 4


class Reference:
    """One call's truth, for as many results as there are. Real activations get the worst-case bound."""

    def __init__(self, call: Loaded, strict: bool = False) -> None:
        self.call, self._asked_strict = call, strict
        self._strict = strict or call.dumped.fp32_scores
        self._truths: dict[Precision, Truth] = {}
        self._paging = call.paging

    def on_pages_of(self, batch: Batch) -> "Reference":
        """For a backend, which found the same keys on other pages."""
        other = copy.copy(self)
        other._strict = self._asked_strict
        other._paging = lambda: paging_of(batch)
        return other

    @torch.no_grad()
    def judge(
        self, out: Tensor, lse: Tensor | None, explain: bool = True, precision: Precision | None = None
    ) -> Judgement:
        """`lse` is in base e. Without `explain`, a result that is plainly wrong gets no cause."""
        evidence = replace(self.call.evidence, out=out, lse=lse)
        declared = _at(evidence, precision or rounding_in(evidence).precision)
        found = self._judge(declared, _at(evidence, "low"), explain)
        if poisoned := list(self.call.poisoned):
            left_out = f"left out, for NaN or infinity in the inputs: {named('request', poisoned)}"
            found = replace(found, lines=(*found.lines, left_out))
        return replace(found, call=described(self.call))

    def _judge(self, declared: Evidence, low: Evidence, explain: bool) -> Judgement:
        largest = self._shares(declared)
        share = float(largest.max())
        if share <= 1:
            return self._judge_lse(declared, low) or Judgement("right", share=share)
        wider = self._shares(low)
        if wider.max() > 1:
            found = self._explain((declared, largest), (low, wider)) if explain else None
            return self._wrong(declared, largest, found)
        if found := fault_within_wide_bound(self._suspect(declared, largest)):
            return self._wrong(declared, largest, found)
        if self._strict:
            cause = "it is less precise than fp32 scores allow, and no hypothesis explains it"
            return Judgement("wrong", cause, (self._worst(declared, largest),), share)
        return self._judge_lse(low, low) or Judgement("lower precision", share=float(wider.max()))

    def _truth(self, evidence: Evidence) -> Truth:
        if (precision := rounding_in(evidence).precision) not in self._truths:
            self._truths[precision] = truth_of(evidence)
        return self._truths[precision]

    def _shares(self, evidence: Evidence) -> Tensor:
        return output_shares(evidence, self._truth(evidence), evidence.out)

    def _suspect(self, evidence: Evidence, largest: Tensor) -> Suspect:
        return Suspect(replace(evidence, paging=self._paging()), self._truth(evidence), largest)

    def _explain(self, *levels: tuple[Evidence, Tensor]) -> Explanation:
        """A kernel may have a fault, and 16-bit scores as well."""
        found = search(self._suspect(*levels[0]))
        return search(self._suspect(*levels[1])) if found.cause == "unexplained" else found

    def _wrong(self, evidence: Evidence, largest: Tensor, found: Explanation | None) -> Judgement:
        lines = (self._worst(evidence, largest), *(found.lines if found else ()))
        explained = found is not None and found.cause not in _SYMPTOMS
        return Judgement("wrong", _sentence(found), lines, float(largest.max()), explained=explained)

    def _judge_lse(self, declared: Evidence, low: Evidence) -> Judgement | None:
        """None where it is right. 16-bit scores may move it, too."""
        found = explain_lse(declared, self._truth(declared))
        if not found or declared.lse is None or not (self._strict or explain_lse(low, self._truth(low))):
            return None
        truth = self._truth(declared)
        every = shares(declared.lse, truth.lse, truth.lse_bound)
        every[torch.from_numpy(truth.empty_rows).to(every.device)] = 0
        explained = found.cause not in _SYMPTOMS
        cause = _sentence(found) if explained else "its output is right, but its LSE is not"
        return Judgement("wrong", cause, found.lines, float(every.max()), "lse", explained)

    def _worst(self, evidence: Evidence, largest: Tensor) -> str:
        truth = self._truth(evidence)
        row, head = divmod(int(largest.argmax()), largest.shape[1])
        got, want, bound = (x[row, head].double() for x in (evidence.out, truth.out, truth.out_bound))
        channel, share = int(shares(got, want, bound).argmax()), float(largest.max())
        times = f", {share:.3g} times the bound" if math.isfinite(share) else ""
        return (
            f"{int((largest > 1).sum()):,} of {largest.numel():,} rows are wrong; worst at token {row}, "
            f"head {head}, channel {channel}: {got[channel]:.6g}, expected {want[channel]:.6g}{times}"
        )


def _at(evidence: Evidence, precision: Precision) -> Evidence:
    return replace(evidence, rounding=replace(rounding_in(evidence), precision=precision))


def _sentence(found: Explanation | None) -> str | None:
    if found is None:
        return None
    return "no hypothesis explains it" if found.cause == "unexplained" else f"it {found.summary}"


def described(call: Loaded) -> str:
    evidence, options = call.evidence, call.evidence.options
    q, k = evidence.tokens.q, evidence.tokens.k
    parts = ["MLA"] * call.is_mla + ["causal" if options.causal else "non-causal"]
    if 1 < len(evidence.qo_lens) <= _LISTED_REQUESTS:
        lengths = ("+".join(map(str, lens)) for lens in (evidence.qo_lens, evidence.kv_lens))
        parts.append("{} queries, {} keys".format(*lengths))
    else:
        parts += [f"{len(evidence.qo_lens)} requests"] * (len(evidence.qo_lens) > 1)
        parts += [count(len(q), "query", "queries"), count(len(k), "key")]
    parts.append(
        count(q.shape[1], "head") if call.is_mla else f"{q.shape[1]}/{k.shape[1]} heads, dim {q.shape[2]}"
    )
    parts += [f"page {call.page_size}"] * bool(call.page_size)
    parts += [str(q.dtype).removeprefix("torch."), f"scale {options.scale:.4g}"]
    parts += [f"window_left {options.window_left}"] * (options.window_left >= 0)
    return ", ".join(parts)
