"""Infers the options that a log cannot show from the call's own result.

flashinfer's `forward` sets the mask, the scale and the cap on the wrapper, and only the `run` inside it is
logged. The defaults would then accuse a right call, so the values that reproduce the result are searched for.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from checksame.attention import Attention, Places
from checksame.attention.building import features_in
from checksame.attention.registry import REGISTERED
from checksame.attention.score_mod import ScoreMod
from checksame.basics.tensors import ragged
from checksame.dumps.replay.loading import Loaded

CallOptions = dict[str, Any]  # as `Attention.settings` gives them
Knob = Callable[[float], Mapping[str, Any]]  # gives some options for a number that is at least 0

_SAMPLED = 8  # rows of each kind: the worst, and others from all over the call
_CLOSE = 4  # times the best squared error: options that fit worse are not worth judging
_LSE_WEIGHT = 10  # an LSE has more bits than an output, and so pins the numbers down better
_ITERATIONS = 12
_SCALE_FACTORS = (1, 1 / 2, 2, 1 / 4, 4, 1 / 8, 8)  # from which the search starts
_SCORES_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class _Rows:
    """Query rows of one head of one request."""

    products: Tensor  # [rows, keys]: q . k
    v: Tensor  # [keys, dim]
    got: Tensor  # [rows, dim]
    places: Places  # [rows, keys]
    sink: float
    lse: Tensor | None  # [rows], in base e

    def scores(self, options: CallOptions) -> Tensor:
        """Return [rows, keys + 1]; the last column is the sink's."""
        attention = Attention(options["sm_scale"], features_in(options))
        scores, hidden = self.products * attention.scale, ~attention.visible(self.places)
        for mod in attention.scores:
            scores = mod.apply(scores, self.places)
        return pad(scores.masked_fill(hidden, -math.inf), (0, 1), value=self.sink)

    def residuals(self, options: CallOptions, lse_weight: float = 0) -> Tensor:
        """Return the result under `options`, less the dumped one."""
        scores = self.scores(options)
        parts = [scores.softmax(1).nan_to_num()[:, :-1] @ self.v - self.got]
        if lse_weight and self.lse is not None:
            parts.append(lse_weight * (scores.logsumexp(1) - self.lse).nan_to_num(0, 0, 0)[:, None])
        return torch.cat(parts, 1)

    def errors_by_window(self, options: CallOptions, windows: int) -> Tensor:
        """Return the first row's squared error under each `window_left` below `windows`."""
        weights = self.scores({**options, "window_left": -1}).softmax(1).nan_to_num().T[:, :1]
        sums, totals = (x.flip(0).cumsum(0).flip(0) for x in (weights * pad(self.v, (0, 0, 0, 1)), weights))
        by_first_key = ((sums / totals).nan_to_num() - self.got[0]).square().sum(1)
        return by_first_key[(self.places.query[0] - torch.arange(windows)).clamp(min=0)]


@dataclass(frozen=True)
class _Guess:
    fixed: CallOptions
    numbers: dict[Knob, float]

    @property
    def options(self) -> CallOptions:
        return self.fixed | {k: v for knob, number in self.numbers.items() for k, v in knob(number).items()}


def candidates(call: Loaded) -> list[dict[str, Any]]:
    """Return sets of values for the call's unknown options that may reproduce its result, simplest first."""
    default, unknown = call.evidence.attention.settings(), call.dumped.unknown
    if not (sample := _sample(call)):
        return []
    error = partial(_error, sample)

    def scale(factor: float) -> CallOptions:
        return {"sm_scale": default["sm_scale"] * max(factor, 1e-9)}

    mods = [kind.at_strength for kind in REGISTERED if issubclass(kind, ScoreMod)]
    knobs: list[Knob] = [knob for knob in (scale, *mods) if knob(0).keys() & set(unknown)]
    masks = dict.fromkeys([default["causal"], "causal" in unknown or default["causal"]])
    starts = [
        {knob: factor if knob is scale else 0.0 for knob in knobs}
        for factor in (_SCALE_FACTORS if scale in knobs else [1])
    ]
    best = min(
        (_search(sample, [_Guess(default | {"causal": c}, x) for x in starts], unknown) for c in masks),
        key=lambda guess: error(guess.options),
    )
    found = [
        _least_squares(sample, _Guess(best.fixed, {knob: best.numbers[knob] for knob in free}), _LSE_WEIGHT)
        for count in range(len(knobs) + 1)
        for free in combinations(knobs, count)
    ]
    limit = _CLOSE * error(best.options)
    close = [options for options in (default, *(guess.options for guess in found)) if error(options) <= limit]
    return [
        {name: options[name] for name in unknown if options[name] != default[name]}
        for options in close or [best.options]
    ]


def _error(sample: list[_Rows], options: CallOptions) -> float:
    return sum(float(rows.residuals(options).square().sum()) for rows in sample)


def _search(sample: list[_Rows], starts: list[_Guess], unknown: Sequence[str]) -> _Guess:
    """Fit the window and the continuous options alternately, starting from the best of `starts`."""
    longest = max(len(rows.v) for rows in sample)

    def with_window(guess: _Guess) -> _Guess:
        if "window_left" not in unknown:
            return guess
        errors = torch.stack([rows.errors_by_window(guess.options, longest) for rows in sample]).sum(0)
        window = -1 if errors[-1] <= 1.01 * errors.min() else int(errors.argmin())
        return _Guess(guess.fixed | {"window_left": window}, guess.numbers)

    best = min(map(with_window, starts), key=lambda guess: _error(sample, guess.options))
    for _ in range(2):
        best = with_window(_least_squares(sample, best))
    return best


def _least_squares(sample: list[_Rows], start: _Guess, lse_weight: float = 0) -> _Guess:
    """Fit the numbers by Gauss-Newton."""

    def guess(x: Tensor) -> _Guess:
        return _Guess(start.fixed, dict(zip(start.numbers, x.tolist(), strict=True)))

    def residuals(x: Tensor) -> Tensor:
        return torch.cat([rows.residuals(guess(x).options, lse_weight).flatten() for rows in sample])

    x = torch.tensor(list(start.numbers.values()), dtype=torch.float64)
    for _ in range(_ITERATIONS if len(x) else 0):
        left = residuals(x)
        slopes = torch.stack([(residuals(x + step) - left) / 1e-5 for step in 1e-5 * torch.eye(len(x))], 1)
        step = -torch.linalg.pinv(slopes.nan_to_num()) @ left
        if (below := x + step < 0).any():  # those stop at 0, and the others move without them
            step = torch.where(below, -x, -torch.linalg.pinv(slopes.nan_to_num() * ~below) @ left)
        tried = (x + step / 4**n for n in range(3))
        if (better := next((y for y in tried if residuals(y).norm() < 0.999 * left.norm()), None)) is None:
            break
        x = better
    return guess(x)


def _sample(call: Loaded) -> list[_Rows]:
    evidence, options = call.evidence, call.evidence.attention.settings()
    q, k, v, sinks = evidence.tokens.q, evidence.tokens.k, evidence.tokens.v, evidence.tokens.sinks
    requests, places = (torch.from_numpy(x) for x in ragged(evidence.qo_lens))
    keys, values = (x.split(list(evidence.kv_lens)) for x in (k, v))
    heads, group = q.shape[1], q.shape[1] // k.shape[1]

    def rows_of(rows: Tensor, head: int) -> _Rows:
        request = int(requests[rows[0]])
        own_k, own_v = (x[request][:, head // group].cpu().double() for x in (keys, values))
        return _Rows(
            q[rows, head].cpu().double() @ own_k.T * options["k_scale"],
            own_v * options["v_scale"],
            evidence.out[rows, head].cpu().double(),
            Places.in_request(request, evidence.qo_lens[request], len(own_k), places[rows], head),
            -math.inf if sinks is None else float(sinks[head]),
            None if evidence.lse is None else evidence.lse[rows, head].cpu(),
        )

    errors = torch.full((len(q), heads), math.nan)
    for rows, length in zip(
        torch.arange(len(q)).split(list(evidence.qo_lens)), evidence.kv_lens, strict=True
    ):
        if not (length and len(rows)):
            continue
        for some in rows.split(max(_SCORES_AT_ONCE // length, 1)):
            for head in range(heads):
                errors[some, head] = rows_of(some, head).residuals(options).norm(dim=1).float()
    usable = errors.flatten().isfinite().nonzero()[:, 0]
    worst = usable[errors.flatten()[usable].argsort(descending=True)[:_SAMPLED]]
    chosen = {*worst.tolist(), *usable.flip(0)[:: len(usable) // _SAMPLED + 1].tolist()}
    return [rows_of(torch.tensor([at // heads]), at % heads) for at in sorted(chosen)]
