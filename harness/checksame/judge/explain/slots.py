"""Hypotheses for a kernel that read a cache slot too early: zeros, or what another key left there."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from checksame.judge.explain.excerpt import Edit, Excerpt, Guess
from checksame.judge.explain.masks import some_wrong
from checksame.judge.explain.suspect import Fit, Suspect


def stale_slots(suspect: Suspect) -> Iterator[Guess]:
    """Yield hypotheses that a key's slot was read as zeros, or that the newest key's held another key.

    The keys are chosen to fit the output best.
    """
    fit, newest, paging = suspect.sample, suspect.keys - 1, suspect.evidence.paging
    zeroed, source = _closest(fit)

    def slot(key: int) -> str:
        place = f" ({paging.place(suspect.request, key)})" if paging else ""
        return ("the newest key" if key == newest else f"key {key} of {suspect.keys}") + place

    for key in dict.fromkeys([newest, zeroed]):
        yield Guess("stale-slot", f"reads zeros from the slot of {slot(key)}", _filled(key, lambda x: 0))
    if source != newest:
        summary = f"reads a stale slot: key {source} in place of {slot(newest)}"
        yield Guess("stale-slot", summary, _filled(newest, lambda x: x[source]))


def _filled(key: int, content: Callable[[Tensor], Tensor | float]) -> Edit:
    def edit(excerpt: Excerpt) -> Excerpt:
        k, v = excerpt.k.clone(), excerpt.v.clone()
        k[key], v[key] = content(k), content(v)
        return replace(excerpt, k=k, v=v)

    return edit


def _closest(fit: Fit) -> tuple[int, int]:
    """Return the key whose zeroing best explains the output, and the best to read in place of the newest.

    The output equals `got` when the sum of weight * (v - got) over the keys is 0, and each slot is one term
    of that sum.
    """
    excerpt = fit.excerpt
    longer = excerpt.with_more_keys(torch.zeros_like(excerpt.k[:1]), torch.zeros_like(excerpt.v[:1]))
    scores, v = longer.scores(), longer.in_output_units(longer.v)
    errors = v.new_zeros(2, excerpt.keys)
    for row, head in some_wrong(fit):
        seen, weights = ~excerpt.hidden[row, :, None], scores[row, head].softmax(0)[:, None]
        terms = torch.cat([weights * (v - fit.got[row, head]), weights], dim=1)  # [keys + 1, dim + 1]
        own, zero = terms[:-1], terms[-1]
        for error, change in zip(errors, (seen * (zero - own), seen[-1] * (own - own[-1])), strict=True):
            sums = (seen * own).sum(0) + change
            error += (sums[:, :-1] / sums[:, -1:]).square().sum(1)
    zeroed, source = errors.nan_to_num(nan=math.inf).argmin(1).tolist()
    return zeroed, source
