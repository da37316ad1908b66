"""Hypotheses on memory that a row should not have read: other pages, and slots past its last key."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from checksame.basics.tensors import offsets, widen
from checksame.judge.explain.evidence import Paging
from checksame.judge.explain.excerpt import Excerpt, Guess
from checksame.judge.explain.masks import some_wrong
from checksame.judge.explain.suspect import Fit, Suspect
from checksame.judge.explain.words import named
from checksame.problem.describe import count

_MOST_PAIRS = 2**21  # of a page and its stand-in
_MOST_V_PAIRS = 2**15
_MOST_SWAPS = 32  # pages before the last
_MOST_ELEMENTS = 2**25  # of the stand-ins' keys


def leaks(suspect: Suspect) -> Iterator[Guess]:
    paging, n = suspect.evidence.paging, suspect.keys
    tail = -n % paging.page_size if paging else 0
    if tail and paging and paging.pages and paging.k_pool is not None:
        page, first = paging.pages[suspect.request][-1], n % paging.page_size
        for slots in sorted({1, tail, *(min(tail, -n % tile) for tile in (8, 16, 32, 64))} - {0}):
            summary = (
                f"reads past the last key: {named('slot', list(range(first, first + slots)))} of page {page}"
            )
            for later in (None, 0, slots):
                yield Guess("unused-slots", summary, _leak(paging, page, first, slots, later))
    for slots in sorted({1, tail, *(-n % tile for tile in (8, 16, 32, 64, 128))} - {0}):
        yield Guess("unused-slots", f"counts {count(slots, 'slot')} of zeros as keys", _zeros(slots))


def _leak(
    paging: Paging, page: int, first: int, slots: int, later: int | None
) -> Callable[[Excerpt], Excerpt]:
    """Return an edit that appends `slots` unused slots of a page as keys.

    The masks then apply as if the queries were `later` positions later. With None, all rows see those slots.
    """

    def edit(excerpt: Excerpt) -> Excerpt:
        k, v = (x[page - paging.first_page, first : first + slots, excerpt.kv_head] for x in _pools(paging))
        longer = excerpt.with_more_keys(widen(k), widen(v))
        return longer if later is None else replace(longer, hidden=longer.hidden_under(shift=later))

    return edit


def _zeros(slots: int) -> Callable[[Excerpt], Excerpt]:
    return lambda s: s.with_more_keys(s.k.new_zeros(slots, s.k.shape[1]), s.v.new_zeros(slots, s.v.shape[1]))


def _pools(paging: Paging) -> tuple[Tensor, Tensor]:
    assert paging.k_pool is not None
    assert paging.v_pool is not None
    return paging.k_pool, paging.v_pool


@dataclass(frozen=True)
class _Candidates:
    """Every page that a kernel could have read, as far as the evidence holds them."""

    names: list[str]
    own: list[int]  # the suspect's pages among them
    read: Callable[[int], tuple[Tensor, Tensor]]  # for a KV head: [pages, page_size, dim]


def _candidates(suspect: Suspect, paging: Paging) -> _Candidates:
    evidence, size = suspect.evidence, paging.page_size
    if paging.pages and paging.k_pool is not None:
        k_pool, v_pool = _pools(paging)
        return _Candidates(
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
    return _Candidates(
        names, own, lambda head: (paged(evidence.tokens.k[:, head]), paged(evidence.tokens.v[:, head]))
    )


def wrong_pages(suspect: Suspect) -> Iterator[Guess]:
    given = suspect.evidence.paging
    for paging in [given] if given else [Paging(size) for size in (16, 32, 64)]:
        candidates = _candidates(suspect, paging)
        elements = len(candidates.names) * paging.page_size * suspect.sample.excerpt.k.shape[1]
        if len(candidates.own) * len(candidates.names) <= _MOST_PAIRS and elements <= _MOST_ELEMENTS:
            yield from _wrong_pages(suspect, candidates, paging)


def _wrong_pages(suspect: Suspect, candidates: _Candidates, paging: Paging) -> Iterator[Guess]:
    own, names = candidates.own, candidates.names

    def reads(summary: str, table: dict[int, int], only_v: bool = False) -> Guess:
        def edit(excerpt: Excerpt) -> Excerpt:
            pages = [table.get(entry, page) for entry, page in enumerate(own)]
            k, v = (x[pages].flatten(0, 1)[: excerpt.keys] for x in candidates.read(excerpt.kv_head))
            return replace(excerpt, k=excerpt.k if only_v else k, v=v)

        return Guess("wrong-page", summary, edit)

    k, v = candidates.read(suspect.sample.excerpt.kv_head)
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
    """Find the (table entry, page read in its place) that best explains the wrong output.

    Return one pair for the whole sample, then one for each row. The output equals `got` when the sum of
    weight * (v - got) over the keys is 0, and each page adds its own term to that sum.
    """
    excerpt, (pages, size, _) = fit.excerpt, k.shape
    v = excerpt.in_output_units(v.nan_to_num(0, 0, 0))
    nothing = replace(excerpt, k=excerpt.k[:0], v=excerpt.v[:0], hidden=excerpt.hidden[:, :0])
    scores = nothing.with_more_keys(k.nan_to_num(0, 0, 0).flatten(0, 1), v.flatten(0, 1)).scores()
    visible = pad(~excerpt.hidden, (0, -excerpt.keys % size)).view(-1, len(own), size).double()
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
    """Find the two table entries for which replacing V fits best, and the two for which swapping it does."""
    excerpt, (pages, size, _) = fit.excerpt, v.shape
    v = excerpt.in_output_units(v.nan_to_num(0, 0, 0))
    weights = pad(excerpt.exact().weights[0, 0], (0, -excerpt.keys % size)).unflatten(-1, (pages, size))
    replaced, swapped = v.new_zeros(2, pages, pages)
    for row, head in some_wrong(fit):
        mixed = torch.einsum("is,jsd->ijd", weights[row, head], v)
        right = mixed.diagonal().T
        change, excess = mixed - right[:, None], fit.got[row, head] - right.sum(0)
        replaced += (change - excess).square().sum(-1)
        swapped += (change + change.transpose(0, 1) - excess).square().sum(-1)
    return _best(replaced), _best(swapped)
