"""Hypotheses on what a kernel did with the right keys: scales, options, RoPE, channels and heads."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from checksame.judge.explain.scene import Hypothesis, Scene
from checksame.judge.explain.suspect import Fit, Suspect
from checksame.problem.case import MLA_LATENT_DIM, MLA_ROPE_DIM
from checksame.reference import rotate

Edit = Callable[[Scene], Scene]


def _set(**changes: Any) -> Edit:
    return lambda scene: scene.with_options(**changes)


def dropped_options(suspect: Suspect) -> Iterator[Hypothesis]:
    scene = suspect.sample.scene
    for name, default in (("logits_soft_cap", 0.0), ("k_scale", 1.0), ("v_scale", 1.0)):
        if getattr(scene.options, name) != default:
            yield Hypothesis("dropped-option", f"ignores {name}", _set(**{name: default}))
    if scene.sinks is not None:
        yield Hypothesis("dropped-option", "ignores the sinks", lambda s: replace(s, sinks=None))
    if scene.out_scale not in (None, 1):
        yield Hypothesis("dropped-option", "ignores out_scale", lambda s: replace(s, out_scale=1.0))
    if cap := scene.options.logits_soft_cap:
        early = _set(logits_soft_cap=cap * scene.options.scale)
        yield Hypothesis("scale", "caps the scores before it scales them", early)


def rope(suspect: Suspect) -> Iterator[Hypothesis]:
    scene = suspect.sample.scene
    if (scene.k.shape[1], scene.v.shape[1]) == (MLA_LATENT_DIM + MLA_ROPE_DIM, MLA_LATENT_DIM):
        yield Hypothesis("rope", "leaves the RoPE term q_pe . k_pe out of the scores", _cut(MLA_LATENT_DIM))
    if not (given := scene.options.rope):
        return
    yield Hypothesis("rope", "ignores RoPE", _set(rope=None))
    pairs = "the head's halves" if given.interleaved else "neighbouring channels"
    for summary, other in (
        (f"used RoPE base 10000, not {given.base:g}", replace(given, base=1e4)),
        ("ignores the RoPE scale", replace(given, scale=1.0)),
        (f"rotates the whole head, not {given.dim} channels", replace(given, dim=None)),
        (f"pairs {pairs} in RoPE", replace(given, interleaved=not given.interleaved)),
    ):
        if other != given:
            yield Hypothesis("rope", summary, _set(rope=other))
    for summary, shift in (
        ("rotates the queries as if they began at position 0", scene.queries - scene.keys),
        ("rotates the queries one position too far", 1),
        ("rotates the queries one position short", -1),
    ):
        yield Hypothesis("rope", summary, _turn_queries(shift))
    yield Hypothesis(
        "rope",
        "rotates the queries but not the keys",
        lambda s: replace(s, k=rotate(s.k, -s.k_position, given)),
    )


def _turn_queries(shift: int) -> Edit:
    return lambda scene: replace(scene, q_position=scene.q_position + shift)


def _cut(dim: int) -> Edit:
    return lambda s: replace(s, q=s.q * (torch.arange(s.q.shape[-1], device=s.q.device) < dim))


def channels(suspect: Suspect) -> Iterator[Hypothesis]:
    dim = suspect.sample.scene.k.shape[1]
    for used in sorted({(dim - 1) // step * step for step in (16, 32, 64, 128)} - {0, MLA_LATENT_DIM}):
        yield Hypothesis("channels", f"scores only the first {used} of {dim} channels", _cut(used))


def heads(suspect: Suspect) -> Iterator[Hypothesis]:
    fit, kv_heads = suspect.sample, suspect.evidence.tokens.k.shape[1]
    if kv_heads == 1:
        return
    rules: dict[str, Callable[[int], int]] = {f"h % {kv_heads}": lambda head: head % kv_heads}
    for divisor in sorted({suspect.group - 1, suspect.group + 1, 2 ** suspect.group.bit_length()} - {0}):
        rules[f"h // {divisor}"] = lambda head, by=divisor: min(head // by, kv_heads - 1)  # type: ignore[misc]
    for other in range(min(kv_heads, 16)):
        if other != fit.scene.kv_head:
            rules[str(other)] = lambda head, other=other: other  # type: ignore[misc]
    for halves in ("KV", "V", "K"):
        for name, rule in rules.items():
            summary = f"gives query head h the {halves} head {name}, not h // {suspect.group}"
            yield Hypothesis("head-mapping", summary, _other_heads(suspect, rule, halves))


def _other_heads(suspect: Suspect, rule: Callable[[int], int], halves: str) -> Edit:
    def edit(scene: Scene) -> Scene:
        stored = [suspect.stored(rule(head)) for head in scene.heads.tolist()]
        mixed = ((k if "K" in halves else scene.k, v if "V" in halves else scene.v) for k, v in stored)
        return replace(scene, by_head=tuple(mixed))

    return edit


def scales(suspect: Suspect) -> Iterator[Hypothesis]:
    """A well-known value is preferred to the fitted one, where it does as well."""
    fit = suspect.sample
    scale, dims = fit.scene.options.scale, (fit.scene.k.shape[1], fit.scene.v.shape[1])
    known = {dim**-0.5: f"1/sqrt({dim})" for dim in (*dims, 128, 192)}
    known |= {1.0: "", scale * math.log(2): "times ln 2", scale / math.log(2): "times log2 e"}
    fitted = _fit_scale(fit)
    best = fit.misfit(fit.scene.with_options(scale=fitted).out())
    for value, name in known.items():
        if (
            abs(value / fitted - 1) < 0.05
            and fit.misfit(fit.scene.with_options(scale=value).out()) <= 1.1 * best
        ):
            yield Hypothesis(
                "scale",
                f"used scale {_pair(value, scale)}{f' (it is {name})' * bool(name)}",
                _set(scale=value),
            )
    # A row's weights have one free number fewer than it has keys, and the fit takes one.
    free = ((~fit.scene.hidden).sum(-1, keepdim=True) - 1).clamp(min=0).mul(fit.wrong).sum()
    caveat = "some scale fits one row of two keys, whatever went wrong in its scores" if free < 2 else ""
    summary = f"used scale {_pair(fitted, scale)} (fitted)"
    yield Hypothesis("scale", summary, _set(scale=fitted), caveat=caveat)


def _pair(used: float, asked: float) -> str:
    digits = next((d for d in range(3, 8) if f"{used:.{d}g}" != f"{asked:.{d}g}"), 8)
    return f"{used:.{digits}g}, not {asked:.{digits}g}"


def _fit_scale(fit: Fit) -> float:
    """Ever finer grids over the logarithm, from 2^-8 to 2^8 times the scale."""
    scene, options = fit.scene, fit.scene.options
    scores = scene.with_options(logits_soft_cap=0.0).scores()
    v = scene.v * options.v_scale * (scene.out_scale or 1)

    def misfit(octaves: float) -> float:
        scaled, cap = scores * 2**octaves, options.logits_soft_cap
        scaled = (cap * (scaled / cap).tanh() if cap else scaled).masked_fill(
            scene.hidden[:, None], -math.inf
        )
        if scene.sinks is not None:
            scaled = torch.cat([scaled, scene.sinks[:, None].expand(len(scaled), -1, 1)], dim=-1)
        return fit.misfit(scaled.softmax(-1)[..., : scene.keys] @ v)

    best, step = min(map(float, range(-8, 9)), key=lambda x: (misfit(x), abs(x))), 1.0
    for _ in range(14):
        step /= 2
        best = min((best, best - step, best + step), key=misfit)
    return options.scale * 2**best


def output_factor(suspect: Suspect) -> Iterator[Hypothesis]:
    fit = suspect.sample
    want, got = ((x / fit.bound)[fit.wrong] for x in (fit.scene.out(), fit.got))
    factor = float((want * got).sum() / want.square().sum())
    if 0 < factor < math.inf:
        edit = _set(v_scale=fit.scene.options.v_scale * factor)
        yield Hypothesis("output-factor", f"gives {factor:.4g} times the right output (fitted)", edit)
