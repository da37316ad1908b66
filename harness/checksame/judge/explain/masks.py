"""Hypotheses on which of its own keys a row saw."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from checksame.judge.explain.scene import Hypothesis, Scene
from checksame.judge.explain.suspect import Fit, Suspect
from checksame.judge.explain.words import named

Mask = Callable[[Scene], Tensor]
KEY_CAUSES = ("missing-keys", "extra-keys", "wrong-keys")


def key_cause(missing: bool, extra: bool) -> str:
    return KEY_CAUSES[missing + 2 * extra - 1]


def hypotheses(suspect: Suspect) -> Iterator[Hypothesis]:
    """Of several with the same effect on these rows, only the first.

    In a small case, to ignore a mask is to miss it by one key: a claim that wide names the narrow one too.
    """
    scene = suspect.sample.scene
    tried, common = [scene.hidden], list(_common(scene))
    for summary, mask in (*common, *_fitted(suspect)):
        hidden = mask(scene)
        if not any(torch.equal(hidden, other) for other in tried):
            tried.append(hidden)
            cause = key_cause(bool((hidden & ~scene.hidden).any()), bool((scene.hidden & ~hidden).any()))
            others = [pair for pair in common if pair[1] is not mask and summary.startswith("ignores")]
            alike = [Hypothesis(cause, s, _masked(m)) for s, m in others if torch.equal(m(scene), hidden)]
            yield Hypothesis(cause, summary, _masked(mask), tuple(alike[:1]))


def _masked(mask: Mask) -> Callable[[Scene], Scene]:
    return lambda scene: replace(scene, hidden=mask(scene))


def _without(first: int, end: int) -> Mask:
    return lambda s: s.hidden | ((s.k_position >= first) & (s.k_position < end))


def _window(width: int) -> Mask:
    return lambda s: s.mask(window_left=width)


def _common(scene: Scene) -> Iterator[tuple[str, Mask]]:
    options, n = scene.options, scene.keys
    yield "leaves out the newest key", _without(n - 1, n)
    yield (
        "leaves out the newest key of each row",
        lambda s: s.hidden | (s.k_position == s.q_position[:, None]),
    )
    if options.window_left >= 0:
        yield "ignores the window", _window(-1)
        for width in (options.window_left + 1, options.window_left - 1):
            yield f"used window_left {width}, not {options.window_left}", _window(width)
        yield "starts every row's window where the last row's starts", _common_window(n - 1)
        yield "starts every row's window where the first row's starts", _common_window(n - scene.queries)
    if options.causal:
        yield "ignores the causal mask", lambda s: s.mask(causal=False)
        yield (
            "lets each row see one key past its own",
            lambda s: s.hidden & (s.k_position != s.q_position[:, None] + 1),
        )
    else:
        yield "applies a causal mask that was not asked for", lambda s: s.mask(causal=True)
    yield "aligns the mask top-left, not bottom-right", lambda s: s.mask(s.queries - s.keys)
    yield "takes the request to be one key shorter", lambda s: s.mask(-1) | (s.k_position == n - 1)


def _common_window(position: int) -> Mask:
    return lambda s: s.mask(window_left=-1) | (s.k_position < position - s.options.window_left)


def _fitted(suspect: Suspect) -> Iterator[tuple[str, Mask]]:
    """The one key, page, head end and tail end whose loss comes closest."""
    n, paging = suspect.keys, suspect.evidence.paging
    key = torch.arange(n, device=suspect.got.device)
    ranges = [(key, key + 1), (key, torch.full_like(key, n)), (torch.zeros_like(key), key + 1)]
    for size in (paging.page_size,) if paging else (16, 64):
        ranges.append((key[::size], (key[::size] + size).clamp(max=n)))
    for best, (firsts, ends) in zip(_closest_losses(suspect.sample, ranges), ranges, strict=True):
        first, end = int(firsts[best]), int(ends[best])
        place = f" ({'from ' * (end - first > 1)}{paging.place(suspect.request, first)})" if paging else ""
        yield f"leaves out {named('key', list(range(first, end)), '..')} of {n}{place}", _without(first, end)


def _closest_losses(fit: Fit, ranges: list[tuple[Tensor, Tensor]]) -> list[int]:
    scene = fit.scene
    exact = scene.exact()
    v = scene.v * scene.options.v_scale * (scene.out_scale or 1)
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
    """A few (row, head) of the sample, the first and the last among them."""
    pairs = fit.wrong.nonzero().tolist()
    return [pairs[i] for i in sorted({step * (len(pairs) - 1) // 5 for step in range(6)})]
