"""Judges the result of a dumped attention call against the float64 reference of its own inputs."""

import copy
from dataclasses import replace

from torch import Tensor

from checksame.dumps.call_verdict import CallVerdict
from checksame.dumps.replay.loading import Loaded
from checksame.judge.explain.evidence import UNEXPLAINED
from checksame.judge.explain.finding import paging_of
from checksame.judge.explain.words import named
from checksame.judge.tensors import Ruling, cached_truth, judge_tensors
from checksame.judge.verdict import DECLARE_FP8
from checksame.problem import Batch, Tokens
from checksame.reference import Precision
from checksame.reference.call import describe_call

_SYMPTOMS = (UNEXPLAINED, "nan", "zeros", "empty-rows", "misplaced-output")
_GIVE_FP8 = "products in fp8 could cause an error of this size; give --precision fp8 if they are meant"


class Reference:
    """One call's reference, shared by all its results. Real activations get the worst-case bound."""

    def __init__(self, call: Loaded, strict: bool = False) -> None:
        self.call, self._asked_strict = call, strict
        self._strict = strict or call.dumped.fp32_scores
        self._truth, self._paging = cached_truth(call.evidence), call.paging

    def for_batch(self, batch: Batch, tokens: Tokens) -> "Reference":
        """Return the reference for a backend that ran the call as `batch`, which was built from `tokens`.

        A packed cache is packed anew for it, and the values move if the dump's writer chose other scales.
        """
        if batch.case.cache_format:
            evidence = replace(self.call.evidence, tokens=tokens, attention=batch.case.attention)
            other = Reference(replace(self.call, evidence=evidence))
        else:
            other = copy.copy(self)
        other._strict, other._paging = self._asked_strict, lambda: paging_of(batch)
        return other

    def judge(
        self, out: Tensor, lse: Tensor | None, explain: bool = True, precision: Precision | None = None
    ) -> CallVerdict:
        """Judge an output and an LSE in base e. Without `explain`, a plainly wrong output gets no cause."""
        evidence = replace(self.call.evidence, out=out, lse=lse)
        evidence = evidence.at_precision(precision) if precision else evidence
        if self._truth(evidence.rounding.precision).sees_no_key:
            return CallVerdict("not replayed", "no query sees a key, so there is nothing to compare")
        ruling = judge_tensors(
            evidence, self._truth, strict=self._strict, explain=explain, paging=self._paging
        )
        found = _in_words(ruling)
        if poisoned := list(self.call.poisoned):
            left_out = f"left out, for NaN or infinity in the inputs: {named('request', poisoned)}"
            found = replace(found, lines=(*found.lines, left_out))
        return replace(found, call=described(self.call))


def _in_words(ruling: Ruling) -> CallVerdict:
    output, lse, found = ruling.output, ruling.lse, ruling.explanation
    explained = found is not None and found.cause not in _SYMPTOMS
    cause, more = (f"it {found.summary}", found.lines) if found else (None, ())
    if found and found.cause == UNEXPLAINED:
        cause = "no hypothesis explains it"
    if output.fault and output.wrong:
        if ruling.only_imprecise:
            cause = "it is less precise than fp32 scores allow, and no hypothesis explains it"
        lines = output.fault.replace(DECLARE_FP8, _GIVE_FP8).split("\n")
        return CallVerdict("wrong", cause, (*lines, *more), output.share, explained=explained)
    if lse and lse.wrong:
        cause = cause if explained else "its output is right, but its LSE is not"
        return CallVerdict("wrong", cause, more, lse.share, "lse", explained)
    if ruling.unchecked:
        return CallVerdict("unverified", ruling.unchecked.replace("\n", "; "), share=output.share)
    return CallVerdict("lower precision" if output.lower_precision else "right", share=output.share)


def described(call: Loaded) -> str:
    return describe_call(call.evidence, call.page_size, call.is_mla)
