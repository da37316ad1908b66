"""Hypotheses for a kernel that read the right keys: a feature's own mistakes, scales, channels and heads."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch

from checksame.attention import Feature, Mistake
from checksame.judge.explain.excerpt import Edit, Excerpt, Guess
from checksame.judge.explain.suspect import Fit, Suspect
from checksame.problem.case import MLA_LATENT_DIM, MLA_ROPE_DIM

_MOST_FITTED_HEADS = 64


def mistakes_in(feature: Feature, suspect: Suspect) -> Iterator[Guess]:
    """Yield the mistakes that a score mod or a format lists for itself."""

    def edit(mistake: Mistake) -> Edit:
        return lambda excerpt: replace(excerpt, attention=excerpt.attention.mistaken(feature, mistake))

    for mistake in feature.mistakes(suspect.evidence.attention.scale):
        yield Guess(mistake.cause, mistake.summary, edit(mistake))


def mla_rope(suspect: Suspect) -> Iterator[Guess]:
    excerpt = suspect.sample.excerpt
    if (excerpt.k.shape[1], excerpt.v.shape[1]) == (MLA_LATENT_DIM + MLA_ROPE_DIM, MLA_LATENT_DIM):
        yield Guess("rope", "leaves the RoPE term q_pe . k_pe out of the scores", _cut(MLA_LATENT_DIM))
        if (scale := excerpt.attention.cache.scale("k")) != 1:
            gains = excerpt.q.new_full((excerpt.k.shape[1],), 1 / scale)
            gains[:MLA_LATENT_DIM] = 1
            yield Guess(
                "rope", "applies k_scale to ckv, but not to k_pe", lambda s: replace(s, q=s.q * gains)
            )


def _cut(dim: int) -> Edit:
    return lambda s: replace(s, q=s.q * (torch.arange(s.q.shape[-1], device=s.q.device) < dim))


def channels(suspect: Suspect) -> Iterator[Guess]:
    dim = suspect.sample.excerpt.k.shape[1]
    for used in sorted({(dim - 1) // step * step for step in (16, 32, 64, 128)} - {0, MLA_LATENT_DIM}):
        yield Guess("channels", f"scores only the first {used} of {dim} channels", _cut(used))


def other_sinks(suspect: Suspect) -> Iterator[Guess]:
    """Yield hypotheses that each head takes the sink of a head further on in its group."""
    sinks, group = suspect.evidence.tokens.sinks, suspect.group

    def shifted(by: int, excerpt: Excerpt) -> Excerpt:
        assert sinks is not None
        heads = excerpt.heads // group * group + (excerpt.heads + by) % group
        return replace(excerpt, sinks=sinks[heads].double())

    for by in () if sinks is None else range(1, min(group, _MOST_FITTED_HEADS)):
        summary = f"gives head h of a group the sink of its head (h + {by}) % {group}"
        yield Guess("score-mod", summary, partial(shifted, by))


def heads(suspect: Suspect) -> Iterator[Guess]:
    fit, kv_heads = suspect.sample, suspect.evidence.tokens.k.shape[1]
    if kv_heads == 1:
        return
    rules: dict[str, Callable[[int], int]] = {f"h % {kv_heads}": lambda head: head % kv_heads}
    for divisor in sorted({suspect.group - 1, suspect.group + 1, 2 ** suspect.group.bit_length()} - {0}):
        rules[f"h // {divisor}"] = lambda head, by=divisor: min(head // by, kv_heads - 1)  # type: ignore[misc]
    for other in range(min(kv_heads, 16)):
        if other != fit.excerpt.kv_head:
            rules[str(other)] = lambda head, other=other: other  # type: ignore[misc]
    for halves in ("KV", "V", "K"):
        for name, rule in rules.items():
            summary = f"gives query head h the {halves} head {name}, not h // {suspect.group}"
            yield Guess("head-mapping", summary, _other_heads(suspect, rule, halves))
    for halves in ("KV", "V", "K"):
        if sources := _fit_heads(suspect, halves):
            yield Guess(
                "head-mapping",
                _moves(sources, halves),
                _other_heads(suspect, partial(_source_of, sources, suspect.group), halves),
            )


def _source_of(sources: dict[int, int], group: int, head: int) -> int:
    return sources.get(head // group, head // group)


def _fit_heads(suspect: Suspect, halves: str) -> dict[int, int]:
    """Map each KV head with wrong output to the KV head that the kernel most likely read in its place.

    Return an empty dict if no head fits for one of them.
    """
    sources = {}
    for fit in suspect.samples():
        misfits = [
            fit.misfit(_other_heads(suspect, lambda _, other=other: other, halves)(fit.excerpt).out())  # type: ignore[misc]
            for other in range(min(suspect.evidence.tokens.k.shape[1], _MOST_FITTED_HEADS))
        ]
        if min(misfits) > fit.misfit(fit.excerpt.out()) / 2:
            return {}
        sources[fit.excerpt.kv_head] = misfits.index(min(misfits))
    return sources


def _moves(sources: dict[int, int], halves: str) -> str:
    if len(sources) == 2 and sorted(sources) == list(reversed(sources.values())):
        return "swaps the {} heads {} and {}".format(halves, *sources)
    moves = [f"{source} for {head}" for head, source in sources.items()]
    shown = moves if len(moves) <= 4 else [*moves[:4], "..."]
    return f"reads the {halves} heads in another order: {', '.join(shown)}"


def _other_heads(suspect: Suspect, rule: Callable[[int], int], halves: str) -> Edit:
    def edit(excerpt: Excerpt) -> Excerpt:
        stored = [suspect.stored(rule(head)) for head in excerpt.heads.tolist()]
        mixed = ((k if "K" in halves else excerpt.k, v if "V" in halves else excerpt.v) for k, v in stored)
        return replace(excerpt, by_head=tuple(mixed))

    return edit


def scales(suspect: Suspect) -> Iterator[Guess]:
    """Yield hypotheses of a wrong softmax scale, fitted to the output.

    Well-known values that fit about as well as the fitted one come first, then the fitted one itself.
    """
    fit = suspect.sample
    scale, dims = fit.excerpt.attention.scale, (fit.excerpt.k.shape[1], fit.excerpt.v.shape[1])
    known = {dim**-0.5: f"1/sqrt({dim})" for dim in (*dims, 128, 192)}
    known |= {1.0: "", scale * math.log(2): "times ln 2", scale / math.log(2): "times log2 e"}
    fitted = _fit_scale(fit)
    best = fit.misfit(fit.excerpt.with_scale(fitted).out())
    for value, name in known.items():
        if abs(value / fitted - 1) < 0.05 and fit.misfit(fit.excerpt.with_scale(value).out()) <= 1.1 * best:
            yield Guess(
                "scale",
                f"used scale {_pair(value, scale)}{f' (it is {name})' if name else ''}",
                partial(Excerpt.with_scale, scale=value),
            )
    # A row's weights have one free number fewer than it has keys, and the fit takes one.
    free = ((~fit.excerpt.hidden).sum(-1, keepdim=True) - 1).clamp(min=0).mul(fit.wrong).sum()
    caveat = "some scale fits one row of two keys, whatever went wrong in its scores" if free < 2 else ""
    summary = f"used scale {_pair(fitted, scale)} (fitted)"
    yield Guess("scale", summary, partial(Excerpt.with_scale, scale=fitted), caveat=caveat)


def _pair(used: float, asked: float) -> str:
    digits = next((d for d in range(3, 8) if f"{used:.{d}g}" != f"{asked:.{d}g}"), 8)
    return f"{used:.{digits}g}, not {asked:.{digits}g}"


def _fit_scale(fit: Fit) -> float:
    """Find the scale that fits best, from 2^-8 to 2^8 times the right one, on ever finer grids."""
    out = fit.excerpt.out_by_scale()

    def misfit(octaves: float) -> float:
        return fit.misfit(out(2**octaves))

    best, step = min(map(float, range(-8, 9)), key=lambda x: (misfit(x), abs(x))), 1.0
    for _ in range(14):
        step /= 2
        best = min((best, best - step, best + step), key=misfit)
    return fit.excerpt.attention.scale * 2**best


def output_factor(suspect: Suspect) -> Iterator[Guess]:
    fit = suspect.sample
    want, got = ((x / fit.bound)[fit.wrong] for x in (fit.excerpt.out(), fit.got))
    factor = float((want * got).sum() / want.square().sum())
    if 0 < factor < math.inf:
        edit = partial(replace, factor=factor)
        yield Guess("output-factor", f"gives {factor:.4g} times the right output (fitted)", edit)
