"""Infers the options that a log cannot show from the call's own result.

flashinfer's `forward` sets the mask, the scale and the cap on the wrapper, and only the `run` inside it is
logged. The defaults would then accuse a right call, so the values that reproduce the result are searched for.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from checksame.attention import Attention, Places
from checksame.attention.building import features_in
from checksame.basics.tensors import ragged
from checksame.dumps.replay.loading import Loaded

CallOptions = dict[str, Any]  # as `Attention.settings` gives them

_SAMPLED = 8  # rows of each kind: the worst, and others from all over the call
_CLOSE = 4  # times the best squared error: options that fit worse are not worth judging
_LSE_WEIGHT = 10  # an LSE has more bits than an output, and so pins the numbers down better
_ITERATIONS = 12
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


def candidates(call: Loaded) -> list[dict[str, Any]]:
    """Return sets of values for the call's unknown options that may reproduce its result, simplest first."""
    default, unknown = call.evidence.attention.settings(), call.dumped.unknown
    if not (sample := _sample(call)):
        return []
    error = partial(_error, sample)
    numbers: list[str] = [name for name in ("sm_scale", "logits_soft_cap") if name in unknown]
    masks = dict.fromkeys([default["causal"], "causal" in unknown or default["causal"]])
    best = min((_search(sample, default | {"causal": c}, unknown, numbers) for c in masks), key=error)
    found = []
    for count in range(len(numbers) + 1):
        for free in combinations(numbers, count):
            start = best | {name: default[name] for name in numbers if name not in free}
            found.append(_least_squares(sample, start, free, _LSE_WEIGHT))
    close = [options for options in (default, *found) if error(options) <= _CLOSE * error(best)]
    return [
        {name: options[name] for name in unknown if options[name] != default[name]}
        for options in close or [best]
    ]


def _error(sample: list[_Rows], options: CallOptions) -> float:
    return sum(float(rows.residuals(options).square().sum()) for rows in sample)


def _search(sample: list[_Rows], best: CallOptions, unknown: Sequence[str], free: list[str]) -> CallOptions:
    """Fit the window and the numbers in turns, starting from the best of some scales."""
    error, longest = partial(_error, sample), max(len(rows.v) for rows in sample)

    def with_window(options: CallOptions) -> CallOptions:
        if "window_left" not in unknown:
            return options
        errors = torch.stack([rows.errors_by_window(options, longest) for rows in sample]).sum(0)
        window = -1 if errors[-1] <= 1.01 * errors.min() else int(errors.argmin())
        return {**options, "window_left": window}

    factors = (1, 1 / 2, 2, 1 / 4, 4, 1 / 8, 8) if "sm_scale" in free else (1,)
    best = min((with_window(best | {"sm_scale": best["sm_scale"] * f}) for f in factors), key=error)
    for _ in range(2):
        best = with_window(_least_squares(sample, best, free))
    return best


def _least_squares(
    sample: list[_Rows], start: CallOptions, free: Sequence[str], lse_weight: float = 0
) -> CallOptions:
    """Fit the scale and the cap by Gauss-Newton, over log(scale) and (100 / cap)^2, which is 0 for no cap."""

    def options(x: Tensor) -> CallOptions:
        squared = float(x[1])
        values = {
            "sm_scale": float(x[0].clamp(-30, 30).exp()),
            "logits_soft_cap": 100 / squared**0.5 if squared > 0 else 0.0,
        }
        return start | {name: values[name] for name in free}

    def residuals(x: Tensor) -> Tensor:
        return torch.cat([rows.residuals(options(x), lse_weight).flatten() for rows in sample])

    cap = start["logits_soft_cap"]
    x = torch.tensor([math.log(start["sm_scale"]), (100 / cap) ** 2 if cap else 0], dtype=torch.float64)
    for _ in range(_ITERATIONS if free else 0):
        left = residuals(x)
        slopes = torch.stack([(residuals(x + step) - left) / 1e-5 for step in 1e-5 * torch.eye(2)], 1)
        step = -torch.linalg.pinv(slopes.nan_to_num()) @ left
        if x[1] + step[1] < 0:  # no cap fits best, so only the scale moves
            step = torch.cat([-torch.linalg.pinv(slopes[:, :1].nan_to_num()) @ left, -x[1:]])
        tried = (x + step / 4**n for n in range(3))
        if (better := next((y for y in tried if residuals(y).norm() < 0.999 * left.norm()), None)) is None:
            break
        x = better
    return options(x)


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
        for some in rows.split(max(_SCORES_AT_ONCE // length, 1)) if length and len(rows) else ():
            for head in range(heads):
                errors[some, head] = rows_of(some, head).residuals(options).norm(dim=1).float()
    usable = errors.flatten().isfinite().nonzero()[:, 0]
    worst = usable[errors.flatten()[usable].argsort(descending=True)[:_SAMPLED]]
    chosen = {*worst.tolist(), *usable.flip(0)[:: len(usable) // _SAMPLED + 1].tolist()}
    return [rows_of(torch.tensor([at // heads]), at % heads) for at in sorted(chosen)]
