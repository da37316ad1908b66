"""Hypotheses on memory that a row should not have read: other pages, and slots past its last key."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from checksame.basics.tensors import offsets
from checksame.judge.explain.evidence import Paging
from checksame.judge.explain.masks import some_wrong
from checksame.judge.explain.scene import Hypothesis, Scene, widen
from checksame.judge.explain.suspect import Fit, Suspect
from checksame.judge.explain.words import named
from checksame.problem.describe import count

_MOST_PAIRS = 2**21  # of a page and its stand-in
_MOST_V_PAIRS = 2**15
_MOST_SWAPS = 32  # pages before the last
_MOST_ELEMENTS = 2**25  # of the stand-ins' keys


def leaks(suspect: Suspect) -> Iterator[Hypothesis]:
    paging, n = suspect.evidence.paging, suspect.keys
    tail = -n % paging.page_size if paging else 0
    if tail and paging and paging.pages and paging.k_pool is not None:
        page, first = paging.pages[suspect.request][-1], n % paging.page_size
        for slots in sorted({1, tail, *(min(tail, -n % tile) for tile in (8, 16, 32, 64))} - {0}):
            summary = (
                f"reads past the last key: {named('slot', list(range(first, first + slots)))} of page {page}"
            )
            for later in (None, 0, slots):
                yield Hypothesis("unused-slots", summary, _leak(paging, page, first, slots, later))
    for slots in sorted({1, tail, *(-n % tile for tile in (8, 16, 32, 64, 128))} - {0}):
        yield Hypothesis("unused-slots", f"counts {count(slots, 'slot')} of zeros as keys", _zeros(slots))


def _leak(paging: Paging, page: int, first: int, slots: int, later: int | None) -> Callable[[Scene], Scene]:
    """The mask covers the slots as if the queries were `later` positions on; with None, all rows see them."""

    def edit(scene: Scene) -> Scene:
        k, v = (x[page - paging.first_page, first : first + slots, scene.kv_head] for x in _pools(paging))
        longer = scene.with_more_keys(widen(k), widen(v))
        return longer if later is None else replace(longer, hidden=longer.mask(later))

    return edit


def _zeros(slots: int) -> Callable[[Scene], Scene]:
    return lambda s: s.with_more_keys(s.k.new_zeros(slots, s.k.shape[1]), s.v.new_zeros(slots, s.v.shape[1]))


def _pools(paging: Paging) -> tuple[Tensor, Tensor]:
    assert paging.k_pool is not None
    assert paging.v_pool is not None
    return paging.k_pool, paging.v_pool


@dataclass(frozen=True)
class _Shelf:
    """Every page that a kernel could have read, as far as the evidence holds them."""

    names: list[str]
    own: list[int]  # the suspect's pages among them
    read: Callable[[int], tuple[Tensor, Tensor]]  # for a KV head: [pages, page_size, dim]


def _shelf(suspect: Suspect, paging: Paging) -> _Shelf:
    evidence, size = suspect.evidence, paging.page_size
    if paging.pages and paging.k_pool is not None:
        k_pool, v_pool = _pools(paging)
        return _Shelf(
            [f"page {paging.first_page + page}" for page in range(len(k_pool))],
            [page - paging.first_page for page in paging.pages[suspect.request]],
            lambda head: (widen(k_pool[:, :, head]), widen(v_pool[:, :, head])),
        )
    counts = [-(-n // size) for n in evidence.kv_lens]
    names = [
        f"page {paging.pages[r][p]}"
        if paging.pages
        else f"keys {p * size}..{min(n, (p + 1) * size) - 1} of request {r}"
        for r, n in enumerate(evidence.kv_lens)
        for p in range(counts[r])
    ]

    def paged(rows: Tensor) -> Tensor:
        parts = widen(rows).split(list(evidence.kv_lens))
        return torch.cat([pad(part, (0, 0, 0, -len(part) % size)) for part in parts]).view(
            len(names), size, -1
        )

    first = int(offsets(counts)[suspect.request])
    own = list(range(first, first + counts[suspect.request]))
    return _Shelf(
        names, own, lambda head: (paged(evidence.tokens.k[:, head]), paged(evidence.tokens.v[:, head]))
    )


def wrong_pages(suspect: Suspect) -> Iterator[Hypothesis]:
    given = suspect.evidence.paging
    for paging in [given] if given else [Paging(size) for size in (16, 32, 64)]:
        shelf = _shelf(suspect, paging)
        elements = len(shelf.names) * paging.page_size * suspect.sample.scene.k.shape[1]
        if len(shelf.own) * len(shelf.names) <= _MOST_PAIRS and elements <= _MOST_ELEMENTS:
            yield from _wrong_pages(suspect, shelf, paging)


def _wrong_pages(suspect: Suspect, shelf: _Shelf, paging: Paging) -> Iterator[Hypothesis]:
    own, names = shelf.own, shelf.names

    def reads(summary: str, table: dict[int, int], only_v: bool = False) -> Hypothesis:
        def edit(scene: Scene) -> Scene:
            pages = [table.get(entry, page) for entry, page in enumerate(own)]
            k, v = (x[pages].flatten(0, 1)[: scene.keys] for x in shelf.read(scene.kv_head))
            return replace(scene, k=scene.k if only_v else k, v=v)

        return Hypothesis("wrong-page", summary, edit)

    k, v = shelf.read(suspect.sample.scene.kv_head)
    for entry, page in dict.fromkeys(_closest_pages(suspect.sample, own, k, v)):
        yield reads(f"reads {names[page]} in place of {names[own[entry]]}", {entry: page})
        if page in own:
            yield reads(
                f"swaps {names[own[entry]]} and {names[page]}", {entry: page, own.index(page): own[entry]}
            )
    # The last page is seen in part, so a swap with it need not look like any one replacement.
    last = len(own) - 1
    for entry in range(last - 1, max(last - 1 - _MOST_SWAPS, -1), -1):
        yield reads(f"swaps {names[own[entry]]} and {names[own[last]]}", {entry: own[last], last: own[entry]})
    if 1 < len(own) ** 2 <= _MOST_V_PAIRS:
        (a, b), (c, d) = _closest_v_pages(suspect.sample, v[own])
        yield reads(f"reads V from {names[own[b]]} in place of {names[own[a]]}", {a: own[b]}, True)
        yield reads(f"swaps the V of {names[own[c]]} and {names[own[d]]}", {c: own[d], d: own[c]}, True)
    if paging.k_pool is not None and own[0] + len(own) <= len(names):
        yield reads("takes a request's pages to be consecutive", {i: own[0] + i for i in range(len(own))})


def _best(errors: Tensor) -> tuple[int, int]:
    return divmod(int(errors.nan_to_num(nan=math.inf).argmin()), errors.shape[1])


def _closest_pages(fit: Fit, own: list[int], k: Tensor, v: Tensor) -> list[tuple[int, int]]:
    """(entry, stand-in) over the sample, then for each of its rows: a swap looks different from each.

    An output is `got` where the sum of weight * (v - got) over the keys is 0, and pages add up in that sum.
    """
    scene, (pages, size, _) = fit.scene, k.shape
    v = v.nan_to_num(0, 0, 0) * scene.options.v_scale * (scene.out_scale or 1)
    nothing = replace(scene, k=scene.k[:0], v=scene.v[:0], hidden=scene.hidden[:, :0])
    scores = nothing.with_more_keys(k.nan_to_num(0, 0, 0).flatten(0, 1), v.flatten(0, 1)).scores()
    visible = pad(~scene.hidden, (0, -scene.keys % size)).view(-1, len(own), size).double()
    errors = []
    for row, head in some_wrong(fit):
        weights = scores[row, head].softmax(0).view(pages, size)
        patterns, pattern = visible[row].unique(dim=0, return_inverse=True)
        mass = patterns @ weights.T  # [patterns, pages]
        pull = torch.einsum("cs,psd->cpd", patterns, weights[..., None] * (v - fit.got[row, head]))
        own_mass, own_pull = mass[pattern, own], pull[pattern, own]
        error = (own_mass.sum() - own_mass)[:, None] + mass[pattern]
        for index, stand_ins in enumerate(pull):
            entries = pattern == index
            error[entries] = torch.cdist(own_pull[entries] - own_pull.sum(0), stand_ins) / error[entries]
        errors.append(error.square())
    return [_best(error) for error in (torch.stack(errors).sum(0), *errors)]


def _closest_v_pages(fit: Fit, v: Tensor) -> tuple[tuple[int, int], tuple[int, int]]:
    """The two entries of the best replacement, and of the best swap."""
    scene, (pages, size, _) = fit.scene, v.shape
    v = v.nan_to_num(0, 0, 0) * scene.options.v_scale * (scene.out_scale or 1)
    weights = pad(scene.exact().weights[0, 0], (0, -scene.keys % size)).unflatten(-1, (pages, size))
    replaced, swapped = v.new_zeros(2, pages, pages)
    for row, head in some_wrong(fit):
        mixed = torch.einsum("is,jsd->ijd", weights[row, head], v)
        right = mixed.diagonal().T
        change, excess = mixed - right[:, None], fit.got[row, head] - right.sum(0)
        replaced += (change - excess).square().sum(-1)
        swapped += (change + change.transpose(0, 1) - excess).square().sum(-1)
    return _best(replaced), _best(swapped)
