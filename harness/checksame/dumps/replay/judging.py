"""Judges the result of a dumped attention call against the float64 reference of its own inputs."""

import copy
from dataclasses import replace

from torch import Tensor

from checksame.dumps.judgement import Judgement
from checksame.dumps.replay.loading import Loaded
from checksame.judge.explain.evidence import UNEXPLAINED
from checksame.judge.explain.finding import paging_of
from checksame.judge.explain.words import named
from checksame.judge.tensors import Ruling, at_precision, cached_truth, judge_tensors
from checksame.problem import Batch
from checksame.problem.describe import count
from checksame.reference import Precision

_SYMPTOMS = (UNEXPLAINED, "nan", "zeros", "empty-rows", "misplaced-output")
_LISTED_REQUESTS = 4


class Reference:
    """One call's reference, shared by all its results. Real activations get the worst-case bound."""

    def __init__(self, call: Loaded, strict: bool = False) -> None:
        self.call, self._asked_strict = call, strict
        self._strict = strict or call.dumped.fp32_scores
        self._truth, self._paging = cached_truth(call.evidence), call.paging

    def on_pages_of(self, batch: Batch) -> "Reference":
        """Return the reference for a backend, which found the same keys on the pages of `batch`."""
        other = copy.copy(self)
        other._strict, other._paging = self._asked_strict, lambda: paging_of(batch)
        return other

    def judge(
        self, out: Tensor, lse: Tensor | None, explain: bool = True, precision: Precision | None = None
    ) -> Judgement:
        """Judge an output and an LSE in base e. Without `explain`, a plainly wrong output gets no cause."""
        evidence = replace(self.call.evidence, out=out, lse=lse)
        evidence = at_precision(evidence, precision) if precision else evidence
        ruling = judge_tensors(
            evidence, self._truth, strict=self._strict, explain=explain, paging=self._paging
        )
        found = _in_words(ruling)
        if poisoned := list(self.call.poisoned):
            left_out = f"left out, for NaN or infinity in the inputs: {named('request', poisoned)}"
            found = replace(found, lines=(*found.lines, left_out))
        return replace(found, call=described(self.call))


def _in_words(ruling: Ruling) -> Judgement:
    output, lse, found = ruling.output, ruling.lse, ruling.explanation
    explained = found is not None and found.cause not in _SYMPTOMS
    cause, more = (f"it {found.summary}", found.lines) if found else (None, ())
    if found and found.cause == UNEXPLAINED:
        cause = "no hypothesis explains it"
    if output.fault and output.wrong:
        if ruling.only_imprecise:
            cause = "it is less precise than fp32 scores allow, and no hypothesis explains it"
        return Judgement(
            "wrong", cause, (*output.fault.split("\n"), *more), output.share, explained=explained
        )
    if lse and lse.wrong:
        cause = cause if explained else "its output is right, but its LSE is not"
        return Judgement("wrong", cause, more, lse.share, "lse", explained)
    return Judgement("lower precision" if output.lower_precision else "right", share=output.share)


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
