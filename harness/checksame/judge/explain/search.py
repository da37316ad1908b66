"""Explains a wrong output from tensors alone, by the first hypothesis that reproduces it."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from checksame.attention import Attention
from checksame.attention.mask import Mask
from checksame.basics.tensors import ragged, widen
from checksame.judge.explain import arithmetic, masks, pages, slots
from checksame.judge.explain.evidence import UNEXPLAINED, Evidence, Explanation, SeenKeys
from checksame.judge.explain.excerpt import Guess
from checksame.judge.explain.finite_masks import finite_masks
from checksame.judge.explain.lse import explain_lse
from checksame.judge.explain.seen import seen_keys, visible_under, wrong_rows_to_draw
from checksame.judge.explain.suspect import Suspect, output_shares, shares
from checksame.judge.explain.words import named
from checksame.reference import truth_of

Family = Callable[[Suspect], Iterator[Guess]]
_TELLING_CHANNELS = 16  # fewer could match another row by chance
_TELLING_SHARE = 2.0  # of the bound; below it, an unrelated small change can fit


def families(attention: Attention) -> list[Family]:
    """List the kinds of hypothesis for a call. Those with fewer fitted numbers come first."""
    own = [partial(arithmetic.mistakes_in, f) for f in attention.features if not isinstance(f, Mask)]
    return [
        *own,
        finite_masks,
        masks.hypotheses,
        arithmetic.mla_rope,
        arithmetic.other_sinks,
        arithmetic.heads,
        pages.leaks,
        arithmetic.channels,
        arithmetic.scales,
        pages.wrong_pages,
        slots.stale_slots,
        arithmetic.output_factor,
    ]


@torch.no_grad()
def explain_tensors(evidence: Evidence) -> Explanation | None:
    """Explain a result, or return None if it lies within its bounds."""
    truth = truth_of(evidence)
    largest = output_shares(evidence, truth, evidence.out)
    if not (largest > 1).any():
        return explain_lse(evidence, truth)
    return search(Suspect(evidence, truth, largest))


def search(suspect: Suspect) -> Explanation:
    if plain := _not_finite(suspect) or _zeros(suspect):
        return plain
    if guesses := fitting_guesses(suspect):
        return explanation_of(suspect, guesses)
    return _misplaced(suspect) or _in_empty_rows(suspect) or unexplained(suspect)


def fitting_guesses(suspect: Suspect) -> list[Guess]:
    """List the hypotheses that reproduce the wrong output, the likeliest first."""
    matches = list(_matches(suspect)) if suspect.keys else []
    return matches and [matches[0], *filter(suspect.reproduced_by, matches[0].alike), *matches[1:]]


def all_guesses(suspect: Suspect) -> Iterator[Guess]:
    for family in families(suspect.evidence.attention):
        for guess in family(suspect):
            yield from (guess, *guess.alike)


def explanation_of(suspect: Suspect, guesses: Sequence[Guess]) -> Explanation:
    """Name the first of some hypotheses that all reproduce the output, and then its rivals."""
    first, *rivals = guesses
    lines = [f"{suspect.where}: reproduced within the bound by a kernel that {first.summary}"]
    lines += [f"these values cannot tell that from one that {rival.summary}" for rival in rivals[:3]]
    if first.caveat:
        lines.append(first.caveat)
    if suspect.share < _TELLING_SHARE:
        lines.append(
            f"the error is only {suspect.share:.3g} times the bound: another small fault could fit too"
        )
    return Explanation(first.cause, first.summary, tuple(lines), _seen(suspect, first))


def _seen(suspect: Suspect, match: Guess) -> SeenKeys | None:
    """Return the keys that the wrong rows saw under the hypothesis, which says nothing of other rows."""
    if match.cause not in masks.KEY_CAUSES:
        return None
    rows = wrong_rows_to_draw(suspect)
    return seen_keys(suspect, rows, visible_under(match, suspect, rows), "hypothesis")


def _matches(suspect: Suspect) -> Iterator[Guess]:
    """Yield the first match of each family, except those whose output equals an earlier match's."""
    excerpt = suspect.sample.excerpt
    outs: list[torch.Tensor] = []
    for family in families(suspect.evidence.attention):
        match = next(filter(suspect.reproduced_by, family(suspect)), None)
        if match and not (outs and family in (arithmetic.scales, arithmetic.output_factor)):
            out = match.edit(excerpt).out()
            if not any(torch.allclose(out, other, rtol=1e-12, atol=0) for other in outs):
                outs.append(out)
                yield match


def _not_finite(suspect: Suspect) -> Explanation | None:
    if suspect.got[suspect.wrong].isfinite().all():
        return None
    kind = "NaN" if suspect.got[suspect.wrong].isnan().any() else "infinity"
    if empty := _in_empty_rows(suspect):
        return Explanation(
            empty.cause, f"gives {kind} for rows that see no key", (f"{empty.lines[0]}, but hold {kind}",)
        )
    tokens, paging = suspect.evidence.tokens, suspect.evidence.paging
    inputs = (tokens.q[suspect.query_span], tokens.k[suspect.key_span], tokens.v[suspect.key_span])
    finite = all(widen(tensor).isfinite().all() for tensor in inputs)
    lines = [
        f"{kind} in {suspect.where}, whose queries, keys and values are {'' if finite else 'not '}all finite"
    ]
    if paging and paging.pages and paging.v_pool is not None and (used := suspect.keys % paging.page_size):
        page = paging.pages[suspect.request][-1]
        if not widen(paging.v_pool[page - paging.first_page, used:]).isfinite().all():
            lines.append(f"the unused slots of page {page}, from slot {used} on, are not finite")
    return Explanation("nan", f"gives {kind}", tuple(lines))


def _zeros(suspect: Suspect) -> Explanation | None:
    want, bound = (x[suspect.query_span] for x in (suspect.truth.out, suspect.truth.out_bound))
    wrong = (shares(suspect.got, want, bound) > 1) & suspect.wrong[..., None]
    channels = wrong.flatten(0, 1).any(0)
    if suspect.got[suspect.wrong][:, channels].any():
        return None
    whole = not suspect.got[suspect.wrong].any()
    part = "" if whole else f", in {named('channel', channels.nonzero().flatten().tolist())}"
    lines = [f"the output is exactly 0 in {suspect.where}{part}"]
    if (
        whole
        and suspect.keys > 1
        and (match := next(filter(suspect.reproduced_by, masks.hypotheses(suspect)), None))
    ):
        alike = [match, *filter(suspect.reproduced_by, match.alike)]
        lines += [f"those rows would see no key in a kernel that {guess.summary}" for guess in alike[:3]]
    return Explanation("zeros", "gives zeros", tuple(lines))


def _misplaced(suspect: Suspect) -> Explanation | None:
    truth, got = suspect.truth, suspect.got[suspect.row, suspect.head]
    matches = (shares(got.expand_as(truth.out), truth.out, truth.out_bound).amax(-1) <= 1).nonzero().tolist()
    error = shares(
        got, *(x[suspect.query_span][suspect.row, suspect.head] for x in (truth.out, truth.out_bound))
    )
    if len(matches) != 1 or int((error > 4).sum()) < _TELLING_CHANNELS:
        return None
    (query, head), (request, row) = matches[0], ragged(suspect.evidence.qo_lens)
    line = (
        f"row {suspect.row}, head {suspect.head} of request {suspect.request} holds "
        f"the right result of row {row[query]}, head {head} of request {request[query]}"
    )
    return Explanation("misplaced-output", "gives one row or head the result of another", (line,))


def _in_empty_rows(suspect: Suspect) -> Explanation | None:
    if not {suspect.query_span.start + row for row in suspect.wrong_rows} <= set(suspect.truth.empty_rows):
        return None
    return Explanation(
        "empty-rows",
        "gives values for rows that see no key",
        (f"{suspect.where} should see no key and be 0",),
    )


def unexplained(suspect: Suspect, tested: bool = False) -> Explanation:
    """Return the explanation "unexplained", for a wrong output that no hypothesis accounts for.

    `tested` says that some hypotheses fitted this output, but none stood out on other inputs.
    """
    line = (
        f"no one hypothesis reproduces {suspect.where} on other inputs too"
        if tested
        else f"no hypothesis reproduces {suspect.where}"
    )
    return Explanation(UNEXPLAINED, UNEXPLAINED, (f"unexplained: {line}",))
