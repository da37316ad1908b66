"""Aligns two runs that cut the same tokens into different steps, by their dumped positions."""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from checksame.dumps import names
from checksame.dumps.dtypes import storage_of
from checksame.dumps.entries import Dump, Entry, Key
from checksame.dumps.tensors import PIECE, Lazy, scratch

Token = tuple[int, int]  # request, position
Place = tuple[int, int]  # step, row


@dataclass
class _Run:
    tokens: dict[int, list[Token]]  # of each step, row by row
    requests: int
    series: dict[Key, dict[int, Entry]]  # a tensor through the steps


def align_tokens(a: Dump, b: Dump) -> list[Entry]:
    """Cuts B's tensors as A's are. Returns the entries that have no counterpart because of the cut alone."""
    positions_a, positions_b = _positions(a), _positions(b)
    shared = positions_a.keys() & positions_b.keys()
    if all(len(positions_a[step]) == len(positions_b[step]) for step in shared):
        return []  # cut alike: positions that differ are then a finding
    run_a, run_b = _run(a, positions_a), _run(b, positions_b)
    _match_requests(run_a, run_b, b)
    places = {token: (step, row) for step, tokens in run_b.tokens.items() for row, token in enumerate(tokens)}
    b.notes.append(
        "the steps were cut differently, so tokens are aligned by position; steps are numbered as in A"
    )
    aside: list[Entry] = []
    for dump, run in ((a, run_a), (b, run_b)):
        dump.entries = [entry for entry in dump.entries if entry.key.step not in run.tokens]
    for key in [*run_a.series, *(key for key in run_b.series if key not in run_a.series)]:
        series_a, series_b = run_a.series.get(key, {}), run_b.series.get(key, {})
        axes = _token_axis(series_a, run_a), _token_axis(series_b, run_b)
        if axes[0] is not None and axes[1] is not None:
            _recut(a, b, series_a, series_b, (axes[0], axes[1]), run_a, places)
        else:
            aside += _pair_by_last_token(a, b, series_a, series_b, run_a, run_b)
    return aside


def _positions(dump: Dump) -> dict[int, list[int]]:
    found: dict[int, list[int]] = {}
    for entry in dump.entries:
        step, value = entry.key.step, entry.value
        if step is None or step in found or not isinstance(value, Lazy) or "int" not in value.dtype:
            continue
        if (
            names.last_word(entry.key.name) in ("positions", "position_ids")
            and sum(n > 1 for n in value.shape) <= 1
        ):
            found[step] = value.load().numbers().reshape(-1).tolist()
    return found


def _run(dump: Dump, positions: dict[int, list[int]]) -> _Run:
    """A token continues the request that last reached the position before it, or else starts a new one."""
    waiting: dict[int, list[tuple[int, int, int]]] = defaultdict(
        list
    )  # by next position: (-step, row, request)
    run = _Run({}, 0, defaultdict(dict))
    for step in sorted(positions):
        tokens = run.tokens[step] = []
        for position in positions[step]:
            if tokens and tokens[-1][1] == position - 1 and not _is_decode(tokens, waiting[position]):
                request = tokens[-1][0]
            elif waiting[position]:
                waiting[position].sort(reverse=True)
                request = waiting[position].pop()[2]
            else:
                request, run.requests = run.requests, run.requests + 1
            tokens.append((request, position))
        for row, (request, position) in enumerate(dict(tokens).items()):
            waiting[position + 1].append((-step, row, request))
        for position in [position for position, requests in waiting.items() if not requests]:
            del waiting[position]
    for entry in dump.entries:
        if entry.key.step is not None and entry.key.step in run.tokens:
            run.series[entry.key._replace(step=None)][entry.key.step] = entry
    return run


def _is_decode(tokens: list[Token], waiting: list[tuple[int, int, int]]) -> bool:
    """Positions 7, 8 are two requests' next tokens if one waits at 8 and the 7 stands alone."""
    return bool(waiting) and tokens[-1][1] > 0 and (len(tokens) == 1 or tokens[-2][0] != tokens[-1][0])


def _match_requests(run_a: _Run, run_b: _Run, b: Dump) -> None:
    """Warm-up comes first, so requests are matched from the last."""
    if not (surplus := run_b.requests - run_a.requests):
        return
    run_b.tokens = {step: [(r - surplus, p) for r, p in tokens] for step, tokens in run_b.tokens.items()}
    longer, first = (run_b, 0) if surplus > 0 else (run_a, -surplus)
    warm_up = sum(all(request < first for request, _ in tokens) for tokens in longer.tokens.values())
    if warm_up:
        side, offset = (b.label, warm_up) if surplus > 0 else ("A", -warm_up)
        b.notes.append(f"{side} seems to start with warm-up; --step-offset {offset} sets that aside")


def _token_axis(series: dict[int, Entry], run: _Run) -> int | None:
    """The first axis that, in every step, is as long as the step has tokens."""
    axes = set(range(4)) if series else set()
    for step, entry in series.items():
        shape = entry.value.shape if isinstance(entry.value, Lazy) and not entry.paged else ()
        axes &= {axis for axis, size in enumerate(shape) if size == len(run.tokens[step])}
    rests = {_without(entry, min(axes)) for entry in series.values()} if axes else set()
    return min(axes) if len(rests) == 1 else None


def _without(entry: Entry, axis: int) -> tuple:
    assert isinstance(entry.value, Lazy)
    return (*entry.value.shape[:axis], *entry.value.shape[axis + 1 :], entry.value.dtype)


def _recut(
    a: Dump,
    b: Dump,
    series_a: dict[int, Entry],
    series_b: dict[int, Entry],
    axes: tuple[int, int],
    run_a: _Run,
    places: dict[Token, Place],
) -> None:
    used: dict[int, int] = defaultdict(int)
    for step, entry in series_a.items():
        tokens = run_a.tokens[step]
        rows = [row for row, token in enumerate(tokens) if token in places and places[token][0] in series_b]
        if len(rows) < len(tokens):
            a.entries.append(_left_over(entry, len(tokens) - len(rows)) if rows else entry)
        if not rows:
            continue
        sources = [places[tokens[row]] for row in rows]
        for source, _ in sources:
            used[source] += 1
        own = (
            _gather({step: entry}, [(step, row) for row in rows], axes[0])
            if len(rows) < len(tokens)
            else None
        )
        a.entries.append(replace(entry, value=own or entry.value))
        value = _gather(series_b, sources, axes[1])
        sites = tuple(site for source in dict(sources) for site in series_b[source].sites)
        b.entries.append(replace(series_b[sources[0][0]], key=entry.key, value=value, sites=sites))
    for step, entry in series_b.items():
        assert isinstance(entry.value, Lazy)
        if spare := entry.value.shape[axes[1]] - used[step]:
            b.entries.append(_left_over(entry, spare))


def _left_over(entry: Entry, count: int) -> Entry:
    return replace(entry, key=entry.key._replace(name=f"{entry.key.name}.({count} of its tokens)"))


def _gather(series: dict[int, Entry], places: list[Place], axis: int) -> Lazy:
    *rest, dtype = _without(series[places[0][0]], axis)

    def read() -> np.ndarray:
        steps, rows = np.array(places).T
        result = scratch((len(places), *rest), storage_of(dtype))
        for step in np.unique(steps).tolist():
            value = series[step].value
            assert isinstance(value, Lazy)
            source, targets = np.moveaxis(value.read(), axis, 0), np.flatnonzero(steps == step)
            for some in np.array_split(targets, 1 + source[:1].size * len(targets) // PIECE):
                result[some] = source[rows[some]]
        return np.moveaxis(result, 0, axis)

    return Lazy((*rest[:axis], len(places), *rest[axis:]), dtype, read)


def _pair_by_last_token(
    a: Dump, b: Dump, series_a: dict[int, Entry], series_b: dict[int, Entry], run_a: _Run, run_b: _Run
) -> list[Entry]:
    """For tensors without a token axis, such as the last token's logits: steps pair if they end alike."""
    ends_a, ends_b = (
        {step: tuple(dict(t).items()) for step, t in run.tokens.items()} for run in (run_a, run_b)
    )
    step_of_b = {end: step for step, end in ends_b.items()}
    known_a, known_b = (
        {token for tokens in run.tokens.values() for token in tokens} for run in (run_a, run_b)
    )
    spare, aside = dict(series_b), []
    for step, entry in series_a.items():
        twin = step_of_b.get(ends_a[step])
        other = None if twin is None else spare.pop(twin, None)
        if twin is not None and other is not None:
            if run_a.tokens[step] != run_b.tokens[twin] and _describes_the_cut(entry):
                aside.append(entry)
            else:
                a.entries.append(entry)
                b.entries.append(replace(other, key=entry.key))
        elif twin is None and series_b and known_b.issuperset(ends_a[step]):
            aside.append(entry)
        else:
            a.entries.append(entry)
    shared_ends = set(ends_a.values())
    for step, entry in spare.items():
        if series_a and ends_b[step] not in shared_ends and known_a.issuperset(ends_b[step]):
            aside.append(entry)
        else:
            b.entries.append(_left_over(entry, len(run_b.tokens[step])) if step in series_a else entry)
    return aside


def _describes_the_cut(entry: Entry) -> bool:
    """Such as qo_indptr or extend_seq_lens."""
    value = entry.value
    return not isinstance(value, Lazy) or ("int" in value.dtype and not names.is_token_ids(entry.key.name))
