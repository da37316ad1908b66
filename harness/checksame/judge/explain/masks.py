"""Hypotheses for a kernel that masked the wrong keys of the right request."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor

from checksame.attention import Attention
from checksame.attention.mask import Mask
from checksame.attention.masks.causal import Causal
from checksame.judge.explain.excerpt import Excerpt, Guess
from checksame.judge.explain.suspect import Fit, Suspect
from checksame.judge.explain.words import named

Hiding = Callable[[Excerpt], Tensor]  # gives the keys that a faulty kernel hides, [rows, keys]
KEY_CAUSES = ("missing-keys", "extra-keys", "wrong-keys")


def key_cause(missing: bool, extra: bool) -> str:
    return KEY_CAUSES[missing + 2 * extra - 1]


def hypotheses(suspect: Suspect) -> Iterator[Guess]:
    """Yield one hypothesis for each distinct mask on the sampled rows.

    In a small case different mistakes give the same mask. A hypothesis then lists those as its rivals.
    """
    excerpt = suspect.sample.excerpt
    common = [*_lost_newest_key(excerpt), *_feature_mistakes(excerpt.attention), *_misaligned(excerpt)]
    effects = [(summary, mask, mask(excerpt)) for summary, mask in common]
    tried = [excerpt.hidden]
    for summary, mask, hidden in chain(effects, ((s, m, m(excerpt)) for s, m in _fitted(suspect))):
        if not any(torch.equal(hidden, other) for other in tried):
            tried.append(hidden)
            cause = key_cause(bool((hidden & ~excerpt.hidden).any()), bool((excerpt.hidden & ~hidden).any()))
            alike = (
                Guess(cause, rival, _masked(other))
                for rival, other, effect in effects
                if not rival.startswith(summary) and torch.equal(effect, hidden)
            )
            yield Guess(cause, summary, _masked(mask), tuple(alike))


def _masked(mask: Hiding) -> Callable[[Excerpt], Excerpt]:
    return lambda excerpt: replace(excerpt, hidden=mask(excerpt))


def _without(first: int, end: int) -> Hiding:
    return lambda s: s.hidden | ((s.places.key >= first) & (s.places.key < end))


def _under(attention: Attention) -> Hiding:
    return lambda excerpt: excerpt.hidden_under(attention)


def _lost_newest_key(excerpt: Excerpt) -> Iterator[tuple[str, Hiding]]:
    yield "leaves out the newest key", _without(excerpt.keys - 1, excerpt.keys)
    yield "leaves out the newest key of each row", lambda s: s.hidden | (s.places.age == 0)


def _feature_mistakes(attention: Attention) -> Iterator[tuple[str, Hiding]]:
    """Yield each mask's own mistakes, those of the most special mask first."""
    for mask in reversed(attention.features):
        if isinstance(mask, Mask):
            for mistake in mask.mistakes(attention.scale):
                yield mistake.summary, _under(attention.mistaken(mask, mistake))


def _misaligned(excerpt: Excerpt) -> Iterator[tuple[str, Hiding]]:
    with_causal = replace(excerpt.attention, features=(Causal(True), *excerpt.attention.features))
    yield "applies a causal mask that was not asked for", _under(with_causal)
    yield "aligns the mask top-left, not bottom-right", lambda s: s.hidden_under(shift=s.queries - s.keys)
    yield (
        "takes the request to be one key shorter",
        lambda s: s.hidden_under(shift=-1) | (s.places.key == s.keys - 1),
    )


def _fitted(suspect: Suspect) -> Iterator[tuple[str, Hiding]]:
    """Yield masks that drop the key, the suffix, the prefix or the page that best explains the output."""
    n, paging = suspect.keys, suspect.evidence.paging
    key = torch.arange(n, device=suspect.got.device)
    ranges = [(key, key + 1), (key, torch.full_like(key, n)), (torch.zeros_like(key), key + 1)]
    for size in (paging.page_size,) if paging else (16, 64):
        ranges.append((key[::size], (key[::size] + size).clamp(max=n)))
    for best, (firsts, ends) in zip(_closest_losses(suspect.sample, ranges), ranges, strict=True):
        first, end = int(firsts[best]), int(ends[best])
        place = (
            f" ({'from ' if end - first > 1 else ''}{paging.place(suspect.request, first)})" if paging else ""
        )
        yield f"leaves out {named('key', list(range(first, end)), '..')} of {n}{place}", _without(first, end)


def _closest_losses(fit: Fit, ranges: list[tuple[Tensor, Tensor]]) -> list[int]:
    excerpt = fit.excerpt
    exact = excerpt.exact()
    v = excerpt.in_output_units(excerpt.v)
    errors = [v.new_zeros(len(firsts)) for firsts, _ in ranges]
    for row, head in some_wrong(fit):
        weights = exact.weights[0, 0, row, head, :, None]
        sums = torch.nn.functional.pad(torch.cat([weights * v, weights], dim=1).cumsum(0), (0, 0, 1, 0))
        for error, (firsts, ends) in zip(errors, ranges, strict=True):
            lost = sums[ends] - sums[firsts]
            out = (sums[-1, :-1] - lost[:, :-1]) / (1 - lost[:, -1:]).clamp(min=1e-9)
            error += (out - fit.got[row, head]).square().sum(1)
    return [int(error.nan_to_num(nan=math.inf).argmin()) for error in errors]


def some_wrong(fit: Fit) -> list[list[int]]:
    """Pick up to six wrong (row, head) pairs of the sample, including the first and the last."""
    pairs = fit.wrong.nonzero().tolist()
    return [pairs[i] for i in sorted({step * (len(pairs) - 1) // 5 for step in range(6)})]
