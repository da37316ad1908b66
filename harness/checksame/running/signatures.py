"""Signatures: tests that a wrong result is wrong in one particular way.

A known fault names its signature, so that it does not hide another fault on the same kind of input.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor

from checksame.attention.masks.window import Window
from checksame.backends import Unavailable, Unsupported
from checksame.backends.kernel import Backend, KernelError, Output
from checksame.basics.tensors import ragged, widen
from checksame.checks.bits import SAME_BITS
from checksame.checks.results import Finding
from checksame.checks.trial import Problem
from checksame.judge.explain.evidence import Evidence
from checksame.judge.explain.excerpt import Excerpt
from checksame.judge.explain.finite_masks import with_stand_in
from checksame.judge.explain.suspect import Suspect, shares
from checksame.judge.lse_conventions import LSE_PER_NAT
from checksame.reference import Call

_SAMPLE = 12  # wrong (row, head) pairs whose keys are fitted
_TILES = (16, 32, 64, 128)  # (query, head) rows of a block
_LONG_SUM = 2048  # keys; XQA uses about half of the bound when a split has 2,700


class _WrongResult:
    """One call's result, and where it is outside its bounds."""

    def __init__(self, problem: Problem, backend: Backend, output: Output) -> None:
        contract, judge = backend.contract.for_case(problem.case), problem.judge(backend.contract)
        self.case, self.truth = problem.case, problem.truth(contract.precision)
        lse = None if output.lse is None else output.lse.double() / LSE_PER_NAT[contract.lse_base]
        call = Call.of(problem.case, problem.tokens, contract.precision)
        self.evidence = Evidence(**vars(call), out=widen(output.out), lse=lse)
        out = judge.compare_output(output.out, contract.precision)
        self.wrong_out = self.wrong = (shares(out.got, out.want, out.bound) > 1).any(-1)  # [queries, q_heads]
        if output.lse is not None:
            own = judge.compare_lse(output.lse, contract.precision)
            self.wrong = self.wrong | (shares(own.got, own.want, own.bound) > 1)

    def of_each_row(self, lengths: Sequence[int]) -> Tensor:
        """Spread one number for each request over its rows: [queries, 1]."""
        return torch.tensor(lengths)[ragged(self.case.qo_lens)[0]].to(self.wrong.device)[:, None]

    @cached_property
    def before_first_key(self) -> Tensor:
        """[queries, 1]: whether a row has a negative position."""
        request, row = ragged(self.case.qo_lens)
        spare = torch.tensor(self.case.kv_lens) - torch.tensor(self.case.qo_lens)
        return (spare[request] + torch.from_numpy(row) < 0).to(self.wrong.device)[:, None]

    def are_plausible(self, where: Tensor) -> bool:
        """Return whether these rows hold an average of values: finite, and not all zeros."""
        rows = self.evidence.out[where]
        return bool(rows.isfinite().all() and (not len(rows) or rows.any()))

    def end_elsewhere(self, where: Tensor, later: bool) -> bool:
        """Return whether sampled rows of `where` match attention whose last visible key is the wrong one.

        That key is after the right one if `later`, and otherwise before it.
        """
        return all(self._row_ends_elsewhere(query, head, later) for query, head in _sample(where))

    def fit(self, where: Tensor, edits: Callable[[Suspect, Excerpt], Iterable[Excerpt]]) -> bool:
        """Return whether each sampled row of `where` is what one of the `edits` of its exact call gives."""

        def fits(query: int, head: int, edited: Excerpt) -> bool:
            out, bound = edited.out_and_bound()
            if (shares(self.evidence.out[query, head], out[0, 0], bound[0, 0]) > 1).any():
                return False
            if self.wrong_out[query, head] or self.evidence.lse is None:
                return True
            error = self.evidence.lse[query, head] - edited.exact().lse.squeeze()
            return bool(error.abs() <= 2 * self.truth.lse_bound[query, head])

        return all(
            any(fits(query, head, edited) for edited in edits(*self.row(query, head)))
            for query, head in _sample(where, _SAMPLE // 2)
        )

    def row(self, query: int, head: int) -> tuple[Suspect, Excerpt]:
        only = torch.zeros_like(self.truth.lse)
        only[query, head] = 2  # the suspect is the row and head with the largest error
        suspect = Suspect(self.evidence, self.truth, only)
        return suspect, suspect.excerpt(*(torch.tensor([i], device=only.device) for i in (suspect.row, head)))

    def _row_ends_elsewhere(self, query: int, head: int, later: bool) -> bool:
        suspect, excerpt = self.row(query, head)
        keys = torch.arange(suspect.keys, device=excerpt.k.device)
        own = suspect.keys - suspect.queries + suspect.row  # the row's position
        end = int(((keys + 1) * ~excerpt.hidden[0]).max()) if suspect.keys else 0
        ends = range(end + 1, suspect.keys + 1) if later else range(max(own, 0) + 1, end)
        if not ends:
            return False
        if later and self.case.causal and self.case.alibi:
            # A causal kernel takes the distance with its sign, which gives every row the last row's weights.
            excerpt = replace(excerpt, rows=torch.full_like(excerpt.rows, suspect.queries - 1))

        def ending_at(key: int) -> Excerpt:
            return replace(excerpt, hidden=torch.where(keys > own, keys >= key, excerpt.hidden))

        if not self.wrong_out[query, head]:  # the LSE must lie between the right one and the extreme one
            assert self.evidence.lse is not None
            limits = [self.truth.lse[query, head], ending_at(ends[-1 if later else 0]).exact().lse.squeeze()]
            slack = self.truth.lse_bound[query, head]
            return bool(min(limits) - slack <= self.evidence.lse[query, head] <= max(limits) + slack)
        got = self.evidence.out[query, head]
        out, bound = ending_at(_best_end(ending_at(suspect.keys), got, ends)).out_and_bound()
        return bool((shares(got, out[0, 0], bound[0, 0]) <= 1).all())


def _sample(where: Tensor, count: int = _SAMPLE) -> list[list[int]]:
    """Return a few (query, head) pairs of those marked, evenly spread."""
    places = where.nonzero()
    return places[torch.linspace(0, len(places) - 1, min(len(places), count)).round().long()].tolist()


def _best_end(excerpt: Excerpt, got: Tensor, ends: range) -> int:
    """Return the key count in `ends` for which attention over that many keys comes closest to `got`.

    The excerpt has one row.
    """
    scores = excerpt.scores()[0, 0].masked_fill(excerpt.hidden[0], -math.inf)
    weights, v = (scores - scores.max()).exp(), excerpt.in_output_units(excerpt.v)
    sink = 0 if excerpt.sinks is None else (excerpt.sinks[0] - scores.max()).exp()
    head, tail = slice(ends[0] - 1), slice(ends[0] - 1, ends[-1])
    totals = sink + weights[head].sum() + weights[tail].cumsum(0)
    outs, sizes = (
        (weights[head] @ x[head] + (weights[tail, None] * x[tail]).cumsum(0)) / totals[:, None]
        for x in (v, v.abs())
    )
    misfit = ((outs - got).abs() / (sizes + excerpt.rounding.tiny / excerpt.rounding.u)).amax(1)
    return ends[int(misfit.nan_to_num(math.inf).argmin())]


def _ends_elsewhere(result: _WrongResult, later: bool) -> bool:
    # Under fused RoPE, a row with a negative position may be rotated wrongly as well.
    rotated = result.wrong & result.before_first_key & (result.case.rope is not None)
    return result.are_plausible(rotated) and result.end_elsewhere(result.wrong & ~rotated, later)


def _only_negative_positions(result: _WrongResult) -> bool:
    return not (result.wrong & ~result.before_first_key).any() and result.are_plausible(result.wrong)


def _sink_overflows_lse(result: _WrongResult) -> bool:
    sinks, lse = result.evidence.tokens.sinks, result.evidence.lse
    if sinks is None or lse is None or result.wrong_out.any():
        return False
    return bool(((result.truth.lse - sinks < 1e-9) & ~lse.isfinite())[result.wrong].all())


def _very_negative_scores(result: _WrongResult) -> bool:
    """Test for a mask of -5e4, applied to the stored q . k or to base-2 scores."""
    mask = -5e4 * result.case.scale * result.case.k_scale
    return bool((result.truth.lse[result.wrong] < max(mask, -5e4 * math.log(2)) + 20).all())


def _only_early_queries(result: _WrongResult) -> bool:
    """Test whether only queries before a request's last 65 are wrong, by seeing too many keys.

    That is what happens if the causal mask is applied to only the last two tiles of 64 keys.
    """
    row = torch.from_numpy(ragged(result.case.qo_lens)[1]).to(result.wrong.device)[:, None]
    late = row >= result.of_each_row(result.case.qo_lens) - 65
    if (result.wrong & late).any() or not result.are_plausible(result.wrong):
        return False
    lse, truth = result.evidence.lse, result.truth
    return lse is not None and bool((lse >= truth.lse - truth.lse_bound)[result.wrong].all())  # keys only add


def _stray_bytes_without_keys(result: _WrongResult) -> bool:
    """Test whether only requests without keys are wrong, with some of their zeros overwritten."""
    has_keys = result.of_each_row(result.case.kv_lens) > 0
    return not (result.wrong & has_keys).any() and bool((result.evidence.out[result.wrong] == 0).any())


def _long_sum_falls_short(result: _WrongResult) -> bool:
    """Test for an accumulator that truncates, and so pulls a long sum towards 0."""
    got, truth = result.evidence.out, result.truth
    ratio = (got / truth.out)[(got - truth.out).abs() > truth.out_bound]
    short = result.of_each_row(result.case.kv_lens) < _LONG_SUM
    return result.are_plausible(result.wrong) and not (
        (result.wrong & short).any() or (ratio <= 0).any() or (ratio >= 1).any()
    )


def _values_in_first_rows_window(result: _WrongResult) -> bool:
    """Test for a kernel that zeroes V outside the window of the first row of each block of rows."""
    case = result.case

    def edits(suspect: Suspect, row: Excerpt) -> Iterator[Excerpt]:
        blocks = [max(1, tile // case.group) for tile in _TILES]
        # Where the group does not divide a tile, the block before writes some heads of a first row too.
        backs = (back for n in blocks for back in (suspect.row % n, suspect.row % n or min(n, suspect.row)))
        for back in dict.fromkeys(backs):
            age = row.places.age[0] - back
            lost = (age if case.causal else age.abs()) > case.window_left
            yield replace(row, v=row.v.masked_fill(lost[:, None], 0))

    return bool(result.evidence.out.isfinite().all()) and result.fit(result.wrong, edits)


def _shared_rows_masked_twice(result: _WrongResult) -> bool:
    """Test for that kernel under a group that does not divide a tile, so that two blocks write one row."""
    return _TILES[-1] % result.case.group != 0 and _values_in_first_rows_window(result)


def _nan_from_freed_pages(result: _WrongResult) -> bool:
    case = result.case
    kept = case.attention.first_kept_keys(case.shape).tolist()
    spared = result.of_each_row(kept) < case.page_size
    all_nan = result.evidence.out[result.wrong].isnan().all()
    return case.freed_pages and bool(all_nan) and not (result.wrong & spared).any()


def _sinks_by_row_in_tile(result: _WrongResult) -> bool:
    """Test for a kernel that finds a head's sink by its (query, head) row within a tile of 32."""
    group, sinks = result.case.group, result.evidence.tokens.sinks

    def edits(suspect: Suspect, row: Excerpt) -> Iterator[Excerpt]:
        if sinks is not None:
            first, place = suspect.head // group * group, suspect.row * group + suspect.head % group
            yield replace(row, sinks=sinks[first + place % 32 % group, None].double())

    return result.fit(result.wrong, edits)


def _scores_below_minus_100000(result: _WrongResult) -> bool:
    rows = (result.row(query, head)[1] for query, head in _sample(result.wrong))
    all_nan = bool(result.evidence.out[result.wrong].isnan().all())
    return all_nan and all(row.exact().scores.max() < -1e5 + 20 for row in rows)


def _group_rounded_up(result: _WrongResult) -> bool:
    """Test for a kernel that finds the KV head by a group size rounded up to a multiple of 16."""
    group = result.case.group
    padded, heads = -(-group // 16) * 16, torch.arange(result.case.q_heads, device=result.wrong.device)

    def edits(suspect: Suspect, row: Excerpt) -> Iterator[Excerpt]:
        k, v = suspect.stored(suspect.head // padded)
        yield replace(row, k=k, v=v)

    return not result.wrong[:, heads // padded == heads // group].any() and result.fit(result.wrong, edits)


def _decodes_below_minus_10000(result: _WrongResult) -> Tensor:
    """Return which rows and heads are decodes whose scores lie near or below a mask value of -10000."""
    return (result.of_each_row(result.case.qo_lens) == 1) & (result.truth.lse < -1e4 + 20)


def _mask_of_minus_10000(result: _WrongResult) -> bool:
    if (result.wrong & ~_decodes_below_minus_10000(result)).any():
        return False
    return result.fit(result.wrong, lambda _, row: [with_stand_in(Window, -1e4, row, first=True)])


def _prefill_ignores_window(result: _WrongResult) -> bool:
    def edits(suspect: Suspect, row: Excerpt) -> Iterator[Excerpt]:
        yield replace(row, hidden=row.places.age < 0)

    wrong = result.wrong & ~_decodes_below_minus_10000(result)  # the same call may have that fault too
    decodes = result.of_each_row(result.case.qo_lens) == 1
    return bool(wrong.any()) and not (wrong & decodes).any() and result.fit(wrong, edits)


SIGNATURES: dict[str, Callable[[_WrongResult], bool]] = {
    "sees-later-keys": partial(_ends_elsewhere, later=True),
    "misses-last-keys": partial(_ends_elsewhere, later=False),
    "only-negative-positions": _only_negative_positions,
    "sink-overflows-lse": _sink_overflows_lse,
    "very-negative-scores": _very_negative_scores,
    "only-early-queries": _only_early_queries,
    "stray-bytes-without-keys": _stray_bytes_without_keys,
    "long-sum-falls-short": _long_sum_falls_short,
    "values-in-first-rows-window": _values_in_first_rows_window,
    "shared-rows-masked-twice": _shared_rows_masked_twice,
    "nan-from-freed-pages": _nan_from_freed_pages,
    "sinks-by-row-in-tile": _sinks_by_row_in_tile,
    "scores-below-minus-100000": _scores_below_minus_100000,
    "group-rounded-up": _group_rounded_up,
    "mask-of-minus-10000": _mask_of_minus_10000,
    "prefill-ignores-window": _prefill_ignores_window,
}


def signatures_of(finding: Finding, backend: Backend, wanted: Collection[str]) -> frozenset[str]:
    """Run the finding's call again, and return those of the `wanted` signatures that its result has."""
    with suppress(KernelError, Unsupported, Unavailable):
        for problem in _calls(finding, backend.device):
            backend.plan(batch := problem.batch())
            result = _WrongResult(problem, backend, backend.run(batch))
            if result.wrong.any():
                return frozenset(name for name in wanted if SIGNATURES[name](result))
    return frozenset()


def _calls(finding: Finding, device: torch.device) -> Iterator[Problem]:
    """Yield the plain calls that the failed check may have made.

    For a change of bits, also yield them with ordinary values, under which its cause may pass the bound.
    """
    for case in finding.subject.calls or [finding.subject]:
        yield (problem := Problem(replace(case, checks=(), serving=None), device))
        yield problem.with_other_queries
        yield problem.of_another_layer
        if SAME_BITS in finding.message:
            yield problem.edited(values="normal", sm_scale=None)
