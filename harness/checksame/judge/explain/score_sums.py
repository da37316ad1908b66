"""Recognises a kernel that adds up the channels of q . k in 16 bits, as `tl.sum(q * k)` does."""

from collections.abc import Callable
from dataclasses import replace

import torch

from checksame.judge.explain.evidence import Evidence, Explanation
from checksame.judge.explain.lse import explain_lse
from checksame.judge.explain.suspect import output_shares
from checksame.problem import Tokens
from checksame.reference import Precision, truth_of

_SUMMARY = "sums each score in 16 bits"
_DECLARE = 'declare precision="low-sums" if that is meant'


def explain_score_sums(evidence: Evidence, rerun: Callable[[Tokens], Evidence]) -> Explanation | None:
    """Blame the error on summing q . k in 16 bits, or return None if that does not fit.

    The error must be within the bound for such sums, and must go away when q has one nonzero channel.
    It must also stay when K is made of powers of two, which cures a kernel that loses bits of K instead.
    """
    if not fits_score_sums(evidence):
        return None
    q = evidence.tokens.q
    size = q.float().norm(dim=-1).clamp(max=torch.finfo(q.dtype).max)  # so that scores keep their size
    # One channel at a time, from parts of K that a kernel may read in different ways.
    probes = [torch.zeros_like(q) for _ in range(4)]
    for probe, channel in zip(probes, (0, q.shape[-1] // 2, -1), strict=False):
        probe[..., channel] = size
    for queries in probes:  # the last is all zeros
        if not _is_within(rerun(replace(evidence.tokens, q=queries)), "low"):
            return None
    if _is_within(rerun(_with_coarse_keys(evidence)), "fp32"):
        return None
    line = f"within the bound for a kernel that {_SUMMARY}, and right when q has only one nonzero channel"
    return Explanation("score-sums", _SUMMARY, (line, _DECLARE))


def fits_score_sums(evidence: Evidence) -> bool:
    """Return whether a result is past the bound for 16-bit scores, but within that for 16-bit sums."""
    return _is_within(evidence, "low-sums") and not _is_within(evidence, "low")


def _with_coarse_keys(evidence: Evidence) -> Tokens:
    """Round K to powers of two, none far below its token's largest, which any format reads exactly."""
    tokens, form = evidence.tokens, evidence.attention.cache
    k = form.decode(tokens.k, "k").float()
    sizes = k.abs().maximum(k.abs().amax(-1, keepdim=True) / 16).log2().floor().exp2()
    return tokens.with_keys(form.encode(sizes.copysign(k), "k", evidence.rounding.dtype))


def _is_within(evidence: Evidence, precision: Precision) -> bool:
    truth = truth_of(evidence := evidence.at_precision(precision))
    return not (output_shares(evidence, truth, evidence.out) > 1).any() and not explain_lse(evidence, truth)
