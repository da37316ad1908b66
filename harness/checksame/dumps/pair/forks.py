"""Measures how close the choice was where two runs of a request go on with different tokens."""

from dataclasses import dataclass

import numpy as np

from checksame.dumps import names
from checksame.dumps.dtypes import FLOATS, decode
from checksame.dumps.entries import Dump
from checksame.dumps.pair.requests import Fork, Matching
from checksame.dumps.pair.token_rows import TokenIndex

_NEAR = 0.5  # standard deviations of the logits


@dataclass(frozen=True)
class TokenFork:
    token: int  # its number in A's run
    step: int | None
    request: int  # counted in A, in order of arrival
    position: int
    ids: tuple[int, int]
    margins: tuple[float, float] | None  # each side's logit for its own choice, less that for the other's
    near_tie: bool  # the two logits are close on both sides, so rounding decides
    greedy: bool = False  # each side took the one that its own logits prefer


def measured_forks(a: Dump, b: Dump, matching: Matching) -> list[TokenFork]:
    if not matching.forks:
        return []
    own, other = TokenIndex(a, matching.a), TokenIndex(b, matching.b)
    return [
        _measured(fork, own, other, a.followed) for fork in sorted(matching.forks, key=lambda f: f.tokens)
    ]


def _measured(fork: Fork, a: TokenIndex, b: TokenIndex, followed: bool) -> TokenFork:
    token, ids = fork.tokens[0], (a.run.ids[fork.tokens[0]], b.run.ids[fork.tokens[1]])
    margins, near_tie, greedy = None, False, False
    if fork.before and (a.run.decoded[token] or b.run.decoded[fork.tokens[1]]):
        own, other = _logits(a, fork.before[0], ids), _logits(b, fork.before[1], ids)
        if own and other:
            (x, _), (y, _) = own, other
            margins = float(x[ids[0]] - x[ids[1]]), float(y[ids[1]] - y[ids[0]])
            # Neither need be the largest logit, since a sampler may suppress tokens.
            greedy = min(margins[followed:]) >= 0  # a run that follows repeats its earlier choices
            near_tie = greedy and max(map(abs, margins)) <= max(own[1], other[1])
    return TokenFork(
        token, a.run.step[token], a.run.request[token], a.run.position[token], ids, margins, near_tie, greedy
    )


def _logits(index: TokenIndex, token: int, ids: tuple[int, int]) -> tuple[np.ndarray, float] | None:
    """Return a token's logits, and the gap between two of them that counts as a near tie."""
    step = index.run.step[token]
    named = [s for key, s in index.series.items() if key.layer is None and names.is_logits(key.name)]
    held = [series for series in named if step in series and series[step].is_float and series[step].shape]
    # The widest first: the `output` of vLLM's models is their hidden state.
    for series in sorted(held, key=lambda series: -series[step].shape[-1]):
        entry = series[step]
        rows = index.rows(series).get(step)
        if rows and token in rows.tokens and 0 <= min(ids) <= max(ids) < entry.shape[-1]:
            raw = rows.take(entry.raw(), np.flatnonzero(rows.tokens == token)[:1])
            row = decode(raw, entry.dtype).ravel().astype(float)
            if (finite := row[np.isfinite(row)]).size:
                rounding = 4 * FLOATS[entry.dtype].roundoff * abs(finite.max())
                return row, max(_NEAR * float(finite.std()), rounding)
    return None
