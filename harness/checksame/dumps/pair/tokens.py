"""Regroups B's rows into A's steps, token by token, and marks the rows of A that have no counterpart."""

import math
from collections import Counter
from dataclasses import replace

import numpy as np

from checksame.dumps import names
from checksame.dumps.dtypes import storage_of
from checksame.dumps.entries import Dump, Entry
from checksame.dumps.pair.requests import FORKED, LACKING, OTHER_REQUEST, Matching, Run
from checksame.dumps.pair.shapes import common_shape
from checksame.dumps.pair.steps import describes_the_batch
from checksame.dumps.pair.token_rows import Series, TokenIndex, TokenRows
from checksame.dumps.tensors import PIECE, Lazy, scratch

BY_CUT, AFTER_FORK = "tied to how a step was cut", "after the tokens fork"
OF_OTHER_REQUESTS = "of requests that only one side ran"
_REASONS = {FORKED: AFTER_FORK, OTHER_REQUEST: OF_OTHER_REQUESTS}
Rows = dict[int | None, TokenRows]  # of one series, by step


def align_tokens(a: Dump, b: Dump, matching: Matching, shown: set[int]) -> list[tuple[Entry, str]]:
    """Rewrite both dumps' entries so that they pair by key. Return those set aside, each with the reason.

    `shown` holds tokens of A at which the runs fork. Their ids are still compared, so that they diverge.
    """
    index_a, index_b = TokenIndex(a, matching.a), TokenIndex(b, matching.b)
    if matching.in_place:
        for series in index_a.series.values():
            rows = index_a.rows(series)
            for step, entry in series.items():
                _mark_padding(entry, rows.get(step), matching.a)
        return []
    cutter = _Cutter(matching, shown)
    if any(step != twin for step, twin in cutter.twins.items()) or not matching.forks:
        b.notes.append(
            "the steps were cut differently, so tokens are matched by request and numbered as in A"
        )
    b.notes += _warm_up_hint(matching)
    for key in {**index_a.series, **index_b.series}:
        own, other = index_a.series.get(key, {}), index_b.series.get(key, {})
        cutter.add(own, index_a.rows(own), other, index_b.rows(other))
    for dump, run, entries in ((a, matching.a, cutter.of_a), (b, matching.b, cutter.of_b)):
        dump.entries = [entry for entry in dump.entries if entry.key.step not in run.steps] + entries
    return cutter.aside


def _mark_padding(entry: Entry, rows: TokenRows | None, run: Run) -> None:
    """Mark the rows that are padding: by their tokens, or else by a mask over keys or an encoder's tokens."""
    shape = entry.shape
    if rows and not (entry.key.layer is None and "mask" in entry.key.name):
        entry.tokens = rows.spread(rows.tokens, shape)
        entry.left_out = entry.tokens < 0 if rows.has_padding else None
        return
    if not entry.is_float:
        return
    for mask in run.steps[entry.key.step].key_masks:
        for axis in range(1, min(len(shape) - 1, 3)):
            if (shape[0], shape[axis]) == mask.shape and not mask.all():
                entry.left_out = TokenRows((0, axis), mask).spread(~mask, shape)
                return


def _mark(entry: Entry, rows: TokenRows, compared: np.ndarray) -> None:
    entry.tokens = rows.spread(np.where(compared, rows.tokens, -1), entry.shape)
    entry.left_out = None if compared.all() else entry.tokens < 0


def _warm_up_hint(matching: Matching) -> list[str]:
    """Suggest --step-offset if one side's first steps have no counterpart. Only ids could show warm-up."""
    for run, counterparts, label, sign in (
        (matching.a, matching.of_a, "A", -1),
        (matching.b, matching.of_b, "B", 1),
    ):
        lacking = [(counterparts[grid[grid >= 0]] == LACKING).all() for grid in run.grids.values()]
        if lacking[0] and not all(lacking):
            offset = sign * lacking.index(False)
            return [f"{label} seems to start with warm-up; --step-offset {offset} sets that aside"]
    return []


class _Cutter:
    """Regroups B's entries into A's steps, one series at a time, and collects both sides' new entries."""

    def __init__(self, matching: Matching, shown: set[int]) -> None:
        self._a, self._b = matching.a, matching.b
        # Padding has the token number -1, and so reads the last item.
        self._in_b, self._in_a = (np.append(x, OTHER_REQUEST) for x in (matching.of_a, matching.of_b))
        self._ids_in_b = self._in_b.copy()
        for fork in (fork for fork in matching.forks if fork.tokens[0] in shown):
            self._ids_in_b[fork.tokens[0]] = fork.tokens[1]
        self.of_a: list[Entry] = []
        self.of_b: list[Entry] = []
        self.aside: list[tuple[Entry, str]] = []
        # Steps of A and B with the same tokens in the same rows,
        self.twins: dict[int | None, int | None] = {}
        self._same_end: dict[int | None, int | None] = {}  # and those whose requests end on the same tokens
        ends_b = {self._ends(self._b, step).tobytes(): step for step in self._b.grids}
        for step, grid in self._a.grids.items():
            if (end := self._in_b[self._ends(self._a, step)].tobytes()) in ends_b:
                self._same_end[step] = ends_b[end]
                expected = np.where(grid < 0, -1, self._in_b[grid])
                if np.array_equal(expected.ravel(), self._b.grids[ends_b[end]].ravel()):
                    self.twins[step] = ends_b[end]

    @staticmethod
    def _ends(run: Run, step: int | None) -> np.ndarray:
        grid = run.grids[step]
        return np.array(list({run.request[token]: token for token in grid[grid >= 0].tolist()}.values()), int)

    def add(self, own: Series, own_rows: Rows, other: Series, other_rows: Rows) -> None:
        sample = next(iter((own or other).values()))
        is_source = any(
            sample.key.name == e.key.name for e in self._sources(self._a if own else self._b, sample)
        )
        bookkeeping = sample.key.layer is None and describes_the_batch(sample) and not is_source
        by_row = not bookkeeping and _rows_are_alike(own, own_rows) and _rows_are_alike(other, other_rows)
        used: set[int | None] = set()
        for step, entry in own.items():
            twin = other.get(self._same_end[step]) if step in self._same_end and not bookkeeping else None
            rows = own_rows.get(step), other_rows.get(twin.key.step) if twin else None
            if twin and self._pair_whole(entry, twin, by_row, *rows):
                _mark_padding(entry, rows[0] if step in self.twins else None, self._a)
                self.of_a.append(entry)
                self.of_b.append(replace(twin, key=entry.key))
                used.add(twin.key.step)
            elif by_row:
                used |= self._pair_by_row(entry, own_rows[step], other, other_rows, is_source)
            else:
                self._leave(entry, self._a, self._in_b, other, bookkeeping, self.of_a)
        for step, entry in other.items():
            if step not in used:
                self._leave(entry, self._b, self._in_a, own, bookkeeping, self.of_b)
            elif by_row and (count := self._lacking(other_rows[step].tokens, self._in_a, self._a, own)):
                self.of_b.append(_left_over(entry, count, "B"))

    @staticmethod
    def _sources(run: Run, entry: Entry) -> list[Entry]:
        return list(run.steps[entry.key.step].sources.values())

    def _pair_whole(
        self, entry: Entry, twin: Entry, by_row: bool, rows: TokenRows | None, twin_rows: TokenRows | None
    ) -> bool:
        """Return whether two tensors of steps that end on the same tokens can be compared as they are."""
        fits = common_shape(entry.shape, twin.shape) is not None
        if entry.key.step not in self.twins:  # only what describes the requests as a whole, such as a cache
            return fits and not (rows or twin_rows or describes_the_batch(entry))
        return not (by_row and rows and twin_rows) or (fits and len(rows.tokens) == len(twin_rows.tokens))

    def _pair_by_row(
        self, entry: Entry, rows: TokenRows, other: Series, other_rows: Rows, is_source: bool
    ) -> set[int | None]:
        """Pair dump A's tensor `entry` with the rows of dump B that belong to the same tokens.

        B may have computed those tokens in several steps. Return these steps.
        """
        wanted = (self._ids_in_b if is_source else self._in_b)[rows.tokens]
        moves = []  # a step of B, rows of `entry`, and rows in that step
        for step in dict.fromkeys(self._b.step[token] for token in wanted[wanted >= 0].tolist()):
            if step in other:
                tokens = other_rows[step].tokens
                order, targets = tokens.argsort(), np.flatnonzero(np.isin(wanted, tokens[tokens >= 0]))
                if len(targets):
                    moves.append((step, targets, order[tokens[order].searchsorted(wanted[targets])]))
        if not moves:
            self._leave(entry, self._a, self._in_b, other, False, self.of_a)
            return set()
        if count := self._lacking(rows.tokens, self._in_b, self._b, other):
            self.of_a.append(_left_over(entry, count, "A"))
        _mark(entry, rows, np.isin(np.arange(len(wanted)), np.concatenate([move[1] for move in moves])))
        sources = [(other[step], other_rows[step], targets, places) for step, targets, places in moves]
        sites = tuple(site for source, *_ in sources for site in source.sites)
        self.of_a.append(entry)
        self.of_b.append(
            replace(sources[0][0], key=entry.key, value=_gather(entry, rows, sources), sites=sites)
        )
        return {step for step, _, _ in moves}

    @staticmethod
    def _lacking(tokens: np.ndarray, counterparts: np.ndarray, other_run: Run, other: Series) -> int:
        """Count the tokens for which the other side should have this tensor, and has not."""
        found = counterparts[tokens].tolist()
        return sum(token == LACKING or (token >= 0 and other_run.step[token] not in other) for token in found)

    def _leave(
        self,
        entry: Entry,
        run: Run,
        counterparts: np.ndarray,
        other: Series,
        bookkeeping: bool,
        kept: list[Entry],
    ) -> None:
        """Set an unpaired entry aside if the runs' batching explains it. Else keep it, to list as missing."""
        grid = run.grids[entry.key.step]
        tokens, other_run = grid[grid >= 0], self._b if run is self._a else self._a
        if not bookkeeping and (count := self._lacking(tokens, counterparts, other_run, other)):
            kept.append(
                _left_over(entry, count, "B") if run is self._b and entry.key.step in other else entry
            )
        else:
            reasons = Counter(_REASONS.get(token, BY_CUT) for token in counterparts[tokens].tolist())
            self.aside.append((entry, reasons.most_common(1)[0][0] if reasons else BY_CUT))


def _rows_are_alike(series: Series, rows: Rows) -> bool:
    """Return whether rows can move between steps. Attention weights cannot: theirs run over a step's keys."""
    kinds = {(rows[step].row_shape(entry.shape), entry.dtype) for step, entry in series.items() if rows}
    return len(kinds) == 1 and not any(
        names.is_attention_weights(e.key.name, e.shape) for e in series.values()
    )


def _left_over(entry: Entry, count: int, side: str) -> Entry:
    """Stand in for rows that have no counterpart, under a name that the other side cannot have."""
    return replace(entry, key=entry.key._replace(name=f"{entry.key.name}.({count} of its tokens in {side})"))


def _gather(
    like: Entry, rows: TokenRows, sources: list[tuple[Entry, TokenRows, np.ndarray, np.ndarray]]
) -> Lazy:
    """Return a tensor laid out as `like` is, with rows from `sources`. Rows that none fills are zero."""
    first, first_rows = sources[0][:2]
    row_shape, own_row = first_rows.row_shape(first.shape), rows.row_shape(like.shape)
    leading = tuple(like.shape[axis] for axis in rows.axes)
    same_size = math.prod(row_shape) == math.prod(own_row)

    def read() -> np.ndarray:
        result = scratch((len(rows.tokens), *row_shape), storage_of(first.dtype))
        for source, source_rows, targets, places in sources:
            array, stride = source.raw(), max(PIECE // max(math.prod(row_shape), 1), 1)
            for at in range(0, len(targets), stride):
                result[targets[at : at + stride]] = source_rows.take(array, places[at : at + stride])
        if not same_size:
            return result.reshape(*leading, *row_shape)
        return np.moveaxis(result.reshape(*leading, *own_row), range(len(leading)), rows.axes)

    return Lazy(like.shape if same_size else (*leading, *row_shape), first.dtype, read)
