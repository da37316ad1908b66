"""The key census: reruns a kernel so that its output shows which keys each row read, and how often.

With q = 0 all keys that a row sees have the same weight, and a one-hot V gives each key a channel.
"""

import time
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from checksame.attention import Keeps
from checksame.backends.kernel import Backend
from checksame.basics.tensors import bits, ragged, widen
from checksame.judge.explain.evidence import Explanation
from checksame.judge.explain.excerpt import Excerpt, Guess
from checksame.judge.explain.list_census import entries_read
from checksame.judge.explain.masks import key_cause
from checksame.judge.explain.seen import rows_to_draw, seen_keys, visible_under, wrong_rows_to_draw
from checksame.judge.explain.suspect import Suspect
from checksame.judge.explain.words import named, spans
from checksame.problem import Batch, Case, Tokens
from checksame.problem.values import CENSUS_MARK

_MOST_WEIGHTS = 2**25
_NO_SINK = -64.0  # weighs nothing beside a score of 0
_TILE = 128  # a kernel may round a list's width up to this
_SLACK = 0.1  # of one key's weight


@dataclass(frozen=True)
class Census:
    """The keys read in the suspect's request, under its worst head. Both tensors are [rows, keys]."""

    counts: Tensor  # how often a row read a key
    expected: Tensor  # bool
    # [rows], with top-k lists: about how many slots a row read that hold none of the keys
    others: Tensor | None = None


def take_census(case: Case, backend: Backend, suspect: Suspect, deadline: float) -> Census | None:
    """Count the keys that each row reads. Return None if time runs out or the weights are not equal."""
    attention = case.attention
    sinks = [mod for mod in attention.scores if mod.extra_logits(suspect.evidence.tokens.sinks) is not None]
    biases = [feature for feature in attention.lacking(Keeps.ZERO_SCORES) if feature not in sinks]
    if not 0 < suspect.queries * suspect.keys <= _MOST_WEIGHTS or any(bias.from_backend for bias in biases):
        return None
    case = replace(case.without(attention.output, *biases), unused="zeros")
    weights = _sweep(case, backend, suspect, deadline)
    if weights is None or not weights.isfinite().all():
        return None
    unit = weights.masked_fill(weights <= 0, torch.inf).amin(1, keepdim=True)
    counts = (weights / unit).round()
    total = weights.sum(1) / (CENSUS_MARK * attention.cache.scale("v"))
    others = None
    if attention.gathers:  # a -1 that is taken for a slot reads zeros, which weigh as much as a key
        others = (counts.sum(1) * (1 / total.clamp(min=1e-9) - 1)).round() * (total < 1 - _SLACK / 2)
        if not (others <= sum(own.entries.shape[1] + _TILE for own in attention.lists)).all():
            return None  # more than a kernel could have read: the marks themselves came out too small
        total = total.masked_fill(others > 0, 1)
    expected = attention.request_mask(case.shape, suspect.request, weights.device, suspect.head)
    # A row's weights add up to 1, or to less if some of its keys weigh in but their V is lost.
    adds_up = (total == 0) | ((total - 1).abs() < _SLACK)
    adds_up |= (total - counts.sum(1) / expected.sum(1)).abs() < _SLACK * total
    whole = ((weights / unit - counts).abs() <= _SLACK).all() and adds_up.all()
    return Census(counts, expected, others) if whole else None


def _sweep(case: Case, backend: Backend, suspect: Suspect, deadline: float) -> Tensor | None:
    """Measure the softmax weights [rows, keys] with q = 0 and a one-hot V, in one run per `v_dim` keys.

    A key's channel in V depends only on its position, not on its request.
    """
    tokens, parts = suspect.evidence.tokens, []
    position = torch.from_numpy(ragged(case.kv_lens)[1]).to(tokens.q.device)
    sinks = None if tokens.sinks is None else torch.full_like(tokens.sinks, _NO_SINK)
    for first in range(0, suspect.keys, case.v_dim):
        if time.monotonic() > deadline:
            return None
        marks = position[:, None, None] == torch.arange(first, first + case.v_dim, device=position.device)
        v = (marks * CENSUS_MARK).expand(-1, case.kv_heads, -1).to(tokens.v.dtype).contiguous()
        k = tokens.k
        if case.kind == "mla":
            k = torch.cat([bits(v), bits(k)[..., case.v_dim :]], dim=-1).view(k.dtype)
        batch = Batch(case, tokens=Tokens(torch.zeros_like(tokens.q), k, v, sinks))
        backend.plan(batch)
        parts.append(widen(backend.run(batch).out[suspect.query_span, suspect.head]).float().clone())
    return torch.cat(parts, dim=1)[:, : suspect.keys]


def _times_due(census: Census, suspect: Suspect) -> Tensor:
    """Return how often each row should read each key: once, unless a top-k list repeats it."""
    if not (lists := suspect.evidence.attention.lists):
        return census.expected.float()
    listed = torch.cat([torch.tensor(own.valid[suspect.query_span]) for own in lists], dim=1) + 1
    due = torch.zeros(len(listed), 1 + suspect.keys).scatter_add_(1, listed, torch.ones(listed.shape))
    return due[:, 1:].to(census.counts.device)


def read_census(census: Census, suspect: Suspect) -> Explanation | None:
    """Say which rows saw the wrong keys, or return None if none did."""
    counts, expected, due = census.counts, census.expected, _times_due(census, suspect)
    differs = (counts != due).any(1) | (False if census.others is None else census.others > 0)
    if not suspect.evidence.judge_empty_rows:
        differs &= expected.any(1)
    rows = differs.nonzero().flatten().tolist()
    if not rows:
        return None
    missing, extra = (counts < due)[differs], (counts > due)[differs]
    verb = "attend" if len(rows) > 1 else "attends"
    lines = [f"{named('row', rows)} of request {suspect.request} {verb} to the wrong keys"]
    first_with_keys = next((row for row in rows if expected[row].any()), rows[0])
    lines += [_row(census, suspect, row) for row in sorted({rows[0], first_with_keys, rows[-1]})]
    cause = key_cause(bool(missing.any()), bool(extra.any()) or not missing.any())
    drawn = rows_to_draw(rows, suspect.queries)
    seen = seen_keys(suspect, drawn, counts[drawn], "census")
    return Explanation(cause, "attends to the wrong keys", tuple(lines), seen)


def confirms(census: Census, suspect: Suspect, guess: Guess, right_rows_too: bool = False) -> bool:
    """Return whether the hypothesis's mask matches the keys that the census counted in the wrong rows."""
    sampled = wrong_rows_to_draw(suspect, right_rows_too)
    rows = [row for row in sampled if suspect.wrong[row, suspect.head] or census.expected[row].any()]
    if (census.counts > _times_due(census, suspect).clamp(min=1))[rows].any():  # no mask repeats a key
        return False
    return torch.equal(visible_under(guess, suspect, rows)[:, : suspect.keys], census.counts[rows] > 0)


def accounts_for_output(census: Census, suspect: Suspect) -> bool:
    """Whether the counted keys, under the case's own values, reproduce the wrong output."""
    if census.others is not None and census.others.any():
        return False
    counted = Guess("", "", lambda excerpt: _as_counted(excerpt, census.counts))
    if (
        _times_due(census, suspect) > 1
    ).any():  # an unedited excerpt counts a repeated key once, as a kernel may
        return suspect.agrees_with(counted)
    return suspect.reproduced_by(counted)


def lost_values(census: Census, suspect: Suspect) -> Explanation | None:
    """Test whether the keys that the census misses did get their weight, and only their V was lost."""
    lost = census.expected & (census.counts == 0)

    def edit(excerpt: Excerpt) -> Excerpt:
        own = lost[excerpt.rows]
        without = replace(excerpt, hidden=excerpt.hidden | own)
        keys = own.any(0)
        return without.with_more_keys(excerpt.k[keys], torch.zeros_like(excerpt.v[keys]), ~own[:, keys])

    if not lost.any() or not suspect.reproduced_by(Guess("", "", edit)):
        return None
    summary = "counts keys in the softmax sum, but takes their V as 0"
    rows = lost.any(1).nonzero().flatten().tolist()
    lines = [f"{suspect.where}: reproduced within the bound by a kernel that {summary}"]
    for row in sorted({rows[0], rows[-1]}):
        gone, due = (spans(_keys(keys[row]), "..") for keys in (lost, census.expected))
        lines.append(f"in a key census, row {row} lacks the V of {gone}, among its keys {due}")
    drawn = rows_to_draw(rows, suspect.queries)
    seen = seen_keys(suspect, drawn, census.counts[drawn], "census")
    return Explanation("lost-values", summary, tuple(lines), seen)


def _keys(chosen: Tensor) -> list[int]:
    return chosen.nonzero().flatten().tolist()


def _row(census: Census, suspect: Suspect, row: int) -> str:
    counts, expected = census.counts[row], census.expected[row]
    if census.others is not None:
        lists, token = suspect.evidence.attention.lists, suspect.query_span.start + row
        return f"row {row} {entries_read(lists, token, counts.long().cpu().numpy(), int(census.others[row]))}"
    text = f"row {row} saw {named('key', _keys(counts > 0), '..')}"
    if repeated := _keys(counts > 1):
        text += f" ({spans(repeated, '..')} more than once)"
    due = _keys(expected)
    ends = f"{due[0]}..{due[-1]}" if due else "none"
    text += f", expected {spans(due, '..') if due and len(due) <= due[-1] - due[0] else ends}"
    if paging := suspect.evidence.paging:
        key = _keys(counts != expected)[0]
        kind = "missing" if counts[key] == 0 else "extra"
        text += f"; the first {kind} is key {key}, at {paging.place(suspect.request, key)}"
    return text


def _as_counted(excerpt: Excerpt, counts: Tensor) -> Excerpt:
    """Edit an excerpt so that each row attends to the keys that the census counted for it.

    A key that some row read twice is appended again.
    """
    counts = counts[excerpt.rows]
    edited = replace(excerpt, hidden=counts == 0)
    for times in range(2, min(int(counts.max()), 4) + 1):
        again = (counts >= times).any(0)
        edited = edited.with_more_keys(excerpt.k[again], excerpt.v[again], counts[:, again] < times)
    return edited
