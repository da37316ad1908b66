"""Explains a wrong log-sum-exp whose output is right."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from checksame.judge.explain.evidence import UNEXPLAINED, Evidence, Explanation
from checksame.judge.explain.suspect import shares
from checksame.reference import Truth, truth_of

_FP32_RANGE = 88.0  # exp overflows from 88.7 on


def explain_lse(evidence: Evidence, truth: Truth) -> Explanation | None:
    """Return None if the LSE is within its bounds. Rows that see no key are left to the contract."""
    if evidence.lse is None:
        return None
    wrong = shares(evidence.lse, truth.lse, truth.lse_bound) > 1
    if truth.empty is not None:
        wrong &= ~truth.empty
    if not wrong.any():
        return None
    if overflow := _sink_overflow(evidence, wrong):
        return overflow
    got, bound = evidence.lse[wrong].double(), truth.lse_bound[wrong]
    error = (got - truth.lse[wrong]).norm()
    for cause, summary, lse, stretch in _candidates(evidence, truth):
        if (shares(got, lse[wrong], bound * stretch) <= 1).all() and (got - lse[wrong]).norm() < error / 4:
            return Explanation(cause, summary, (f"reproduced within the bound by a kernel that {summary}",))
    return Explanation(
        UNEXPLAINED, UNEXPLAINED, ("unexplained: the output is right, and no hypothesis gives this LSE",)
    )


def _sink_overflow(evidence: Evidence, wrong: Tensor) -> Explanation | None:
    """Test whether the LSE is lost in just those rows where exp(sink - row maximum) overflows fp32."""
    sinks, lse = evidence.tokens.sinks, evidence.lse
    if sinks is None or lse is None or lse[wrong].isfinite().any():
        return None
    attention = evidence.attention
    mods = [mod for mod in attention.scores if mod.extra_logits(sinks) is not None]
    others = tuple(feature for feature in attention.features if feature not in mods)
    keys_alone = truth_of(replace(evidence, attention=replace(attention, features=others))).lse
    gap = sinks.double() - keys_alone  # the row maximum lies at most log(keys) further down
    spared = gap[~wrong & gap.isfinite()]
    if (
        gap[wrong].min() + math.log(max(1, *evidence.kv_lens)) < _FP32_RANGE
        or (spared > _FP32_RANGE + 1).any()
    ):
        return None
    summary = "leaves the sink out of the row maximum, so that exp(sink - maximum) overflows fp32"
    line = f"the output is right; the LSE is lost only where the sink is {_FP32_RANGE:.0f} above every score"
    return Explanation("sink-overflow", summary, (line, f"that fits a kernel that {summary}"))


def _candidates(evidence: Evidence, truth: Truth) -> Iterator[tuple[str, str, Tensor, float]]:
    """Yield (cause, summary, the LSE that such a kernel gives, the factor on its bound)."""
    yield "lse-base", "gives the LSE in base 2, not base e", truth.lse / math.log(2), 1 / math.log(2)
    yield (
        "lse-base",
        "gives ln 2 times the LSE, as if it were base e in place of base 2",
        truth.lse * math.log(2),
        1,
    )
    yield "lse", "gives the LSE as 0", torch.zeros_like(truth.lse), 0
    for mod in evidence.attention.scores:
        without = truth_of(replace(evidence, attention=evidence.attention.swapped(mod, None)))
        yield "lse", f"leaves {mod.title} out of the LSE", without.lse, 1
        for mistake in mod.mistakes(evidence.attention.scale):  # some move all of a row's scores alike
            mistaken = replace(evidence, attention=evidence.attention.mistaken(mod, mistake))
            if mistake.instead:
                yield "lse", mistake.summary, truth_of(mistaken).lse, 1
    for own in (
        evidence.attention.cache,
        evidence.attention.query,
    ):  # with one key, only the LSE shows a score
        for mistake in own.mistakes(evidence.attention.scale) if own in evidence.attention.features else ():
            mistaken = replace(evidence, attention=evidence.attention.mistaken(own, mistake))
            yield mistake.cause, mistake.summary, truth_of(mistaken).lse, 1
    yield "lse", "lays the LSE out as [heads, queries]", truth.lse.T.reshape(truth.lse.shape), 2
