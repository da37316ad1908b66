"""Judges and explains a result from its tensors alone, where the kernel cannot be run again."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import torch

from checksame.backends import Contract
from checksame.judge.explain import Evidence, Explanation, Paging
from checksame.judge.explain.evidence import UNEXPLAINED
from checksame.judge.explain.low_precision import fault_within_wide_bound
from checksame.judge.explain.lse import explain_lse
from checksame.judge.explain.score_sums import fits_score_sums
from checksame.judge.explain.search import search
from checksame.judge.explain.suspect import Suspect, output_shares
from checksame.judge.verdict import Judge, Measure
from checksame.reference import Precision, Truth, truth_of


@dataclass(frozen=True)
class Ruling:
    """What the judge found in one result."""

    output: Measure
    lse: Measure | None = None  # None if there is no LSE, or the output is already wrong
    explanation: Explanation | None = None  # of the one that is wrong
    only_imprecise: bool = False  # the output is wrong only because the judge was strict
    unchecked: str | None = None  # why the output is no pass, though it is within its bound


def _with_score_sums(found: Explanation | None, evidence: Evidence) -> Explanation | None:
    """Add a line to an unexplained result if its error fits summing q . k in 16 bits.

    This is only a hint: confirming it would need a rerun of the kernel.
    """
    if not (found and found.cause == UNEXPLAINED and fits_score_sums(evidence)):
        return found
    line = 'it is within the bound for a kernel that sums each score in 16 bits (precision="low-sums")'
    return replace(found, lines=(*found.lines, line))


def cached_truth(evidence: Evidence) -> Callable[[Precision], Truth]:
    """Return a function that computes the call's reference at a precision, once."""
    return cache(lambda precision: truth_of(evidence.at_precision(precision)))


@torch.no_grad()
def judge_tensors(
    evidence: Evidence,
    truth: Callable[[Precision], Truth],
    *,
    strict: bool = False,
    explain: bool = True,
    paging: Callable[[], Paging | None] | None = None,
) -> Ruling:
    """Judge the evidence's output, then its LSE. Rows that see no key are left out.

    With `strict`, lower precision is wrong. `paging` builds `evidence.paging` only when it is needed.
    """
    declared = evidence.rounding.precision
    judge = Judge(
        truth,
        evidence.qo_lens,
        Contract(precision=declared, empty_out=None, empty_lse=None),
        evidence.rounding.quantised and not evidence.attention.cache.integer_codes,
    )

    def suspect(precision: Precision) -> Suspect:
        paged = replace(evidence.at_precision(precision), paging=paging() if paging else evidence.paging)
        return Suspect(paged, truth(precision), output_shares(paged, truth(precision), paged.out))

    output = judge.output(evidence.out)
    if output.wrong:
        found = search(suspect(declared)) if explain else None
        if found and found.cause == UNEXPLAINED:  # a kernel may have a fault and 16-bit scores as well
            again = search(suspect("low"))
            found = found if again.cause == UNEXPLAINED else again
        return Ruling(output, explanation=_with_score_sums(found, evidence))
    if output.lower_precision:
        found = fault_within_wide_bound(narrow := suspect(declared))
        if found or strict:
            return Ruling(replace(output, lower_precision=False, share=narrow.share), None, found, not found)

    lse = None if evidence.lse is None else judge.lse(evidence.lse)
    if lse and (lse.wrong or (strict and lse.fault)):
        precision = "low" if output.lower_precision else declared
        found = explain_lse(evidence.at_precision(precision), truth(precision))
        return Ruling(output, replace(lse, lower_precision=False), _with_score_sums(found, evidence))
    return Ruling(output, lse, unchecked=judge.unchecked(evidence.out, output))
